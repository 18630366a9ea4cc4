# Dynamic configuration, for the file provider:
#   traefik --entrypoints.web.address=:8080 --providers.file.filename=traefik.yml
http:
  routers:
    api:
      rule: PathPrefix(`/`)
      middlewares: [tidegate]
      service: api
  middlewares:
    tidegate:
      forwardAuth:
        address: http://127.0.0.1:8400/traefik
        # With true, X-Forwarded-Method and -Uri could come from whoever sent the request.
        trustForwardHeader: false
  services:
    api:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
