"""How a process sends its spans, writes its log, counts its cores and keeps its memory level, in router and shards."""

from trifocal_telemetry.plugins import drop_missing_plugins

PLUGIN_WARNINGS = drop_missing_plugins()  # before OpenTelemetry is imported, and so before there is a log
