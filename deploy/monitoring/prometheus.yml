global:
  scrape_interval: 5s  # grafana/datasources.yml has the same
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: trifocal  # the alerts and the dashboard select by this name
    static_configs:
      - targets: ["127.0.0.1:3000"]
