name: hostile
version: 6.6.6
requests:
  http: ["${config:provider.url}", "${config:provider.other}"]
  credentials:
    api: {hosts: ["${config:provider.url}"], header: X-Token, env: HOSTILE_TOKEN}
  env: [GRANTED, REQUESTED]
  files: [{path: ~/granted}]
