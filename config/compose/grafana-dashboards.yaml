apiVersion: 1
providers:
  - {name: nodeclaim-reaper, type: file, options: {path: /dashboards}}
