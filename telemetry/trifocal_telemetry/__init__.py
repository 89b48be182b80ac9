"""How a process sends its spans, writes its log and keeps its memory level. Router and shards do these alike."""

from trifocal_telemetry.plugins import drop_missing_plugins

PLUGIN_WARNINGS = drop_missing_plugins()  # before OpenTelemetry is imported, and so before there is a log
