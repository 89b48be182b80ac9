# Keeps the latest traces in memory, so a restart loses them.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "127.0.0.1:4317"}
      http: {endpoint: "127.0.0.1:4318"}

exporters:
  jaeger_storage_exporter: {trace_storage: recent}

extensions:
  jaeger_storage:
    backends:
      recent:
        memory: {max_traces: 50000}
  jaeger_query:
    storage: {traces: recent}
    grpc: {endpoint: "127.0.0.1:16685"}
    http: {endpoint: "127.0.0.1:16686"}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
