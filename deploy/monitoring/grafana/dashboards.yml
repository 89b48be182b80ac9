apiVersion: 1

providers:
  - name: trifocal
    type: file
    options:
      path: /etc/grafana/dashboards
