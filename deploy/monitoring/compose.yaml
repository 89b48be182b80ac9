# From the repository's root:
#   docker compose -f deploy/monitoring/compose.yaml up --detach
#   make serve ARGS="--otlp-endpoint http://127.0.0.1:4317"
# Grafana is then on port 3001, Prometheus on 9090 and Jaeger on 16686.
#
# All three share the host's network and listen on loopback. From a bridge network, Prometheus could reach Trifocal only
# if Trifocal listened on more than loopback. In Docker Desktop, turn on host networking first.
name: trifocal-monitoring

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    network_mode: host
    restart: unless-stopped
    command: [--config, /etc/jaeger/config.yml]
    volumes:
      - ./jaeger.yml:/etc/jaeger/config.yml:ro

  grafana:
    image: grafana/grafana:12.2.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3001"  # Trifocal has 3000
      # Nobody logs in. Searching the traces takes an editor's rights.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/trifocal.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/trifocal.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/trifocal.yml:ro
      - ./grafana/trifocal.json:/etc/grafana/dashboards/trifocal.json:ro

volumes:
  metrics:
