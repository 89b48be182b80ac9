"""Spells a number as transformers' processor has num2words do it. That library is under the LGPL."""

_BELOW_TWENTY = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
]
_TENS = {2: "twenty", 3: "thirty", 4: "forty", 5: "fifty", 6: "sixty", 7: "seventy", 8: "eighty", 9: "ninety"}


def in_words(number: int) -> str:
    """Return a number below a million in British English, such as "one hundred and twenty-one"."""
    if number < 20:
        return _BELOW_TWENTY[number]
    if number < 100:
        tens, ones = divmod(number, 10)
        return f"{_TENS[tens]}-{in_words(ones)}" if ones else _TENS[tens]
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    multiple, rest = divmod(number, unit)
    words = f"{in_words(multiple)} {name}"
    if not rest:
        return words
    return f"{words} and {in_words(rest)}" if rest < 100 else f"{words}, {in_words(rest)}"
