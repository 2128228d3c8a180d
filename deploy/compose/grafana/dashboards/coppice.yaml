apiVersion: 1
providers:
  - name: Coppice
    options: { path: /etc/coppice/dashboards }
