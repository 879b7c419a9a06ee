# For Traefik, which gives each call, also of one gRPC connection, to the next replica that is ready.
http:
  routers:
    grpc:
      entryPoints: [grpc]
      rule: PathPrefix(`/`)
      service: grpc
    http:
      entryPoints: [http]
      rule: PathPrefix(`/`)
      service: http
  services:
    grpc:
      loadBalancer:
        servers:
          - url: h2c://replica1:60051
          - url: h2c://replica2:60051
        healthCheck:
          mode: grpc
          interval: 2s
          timeout: 1s
    http:
      loadBalancer:
        servers:
          - url: http://replica1:5006
          - url: http://replica2:5006
        healthCheck:
          path: /ready
          interval: 2s
          timeout: 1s
