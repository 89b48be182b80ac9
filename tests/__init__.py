"""The tests. This file makes them a regular package, so that an installed one named `tests` cannot shadow them."""
