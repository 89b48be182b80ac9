"""Keeps a variable that names a missing OpenTelemetry plugin from crashing the imports.

Clusters set such variables for all their programs. OpenTelemetry's specification says to warn and go on, but its Python
library raises as it is imported, by FastAPI among others.
"""

import os

_ENTRY_POINT_GROUPS = {
    "OTEL_PROPAGATORS": "opentelemetry_propagator",
    "OTEL_PYTHON_TRACER_PROVIDER": "opentelemetry_tracer_provider",
    "OTEL_PYTHON_METER_PROVIDER": "opentelemetry_meter_provider",
}


def drop_missing_plugins() -> list[str]:
    """Take the plugins that are not installed out of their variables, and return a warning for each."""
    warnings = []
    for variable, group in _ENTRY_POINT_GROUPS.items():
        if variable not in os.environ:
            continue
        from importlib import metadata  # which is slow to import, and seldom needed

        installed = metadata.entry_points(group=group).names
        if variable == "OTEL_PROPAGATORS":
            installed.add("none")
        kept = []
        for name in os.environ.pop(variable).replace(",", " ").split():
            if name in installed:
                kept.append(name)
            elif name.lower() in installed:
                kept.append(name.lower())
            else:
                warnings.append(f"{variable} names {name!r}, which is not installed and is ignored")
        if kept:
            os.environ[variable] = ",".join(kept)
    return warnings
