# For `serve deploy examples/serve.yaml`, or as the serveConfigV2 of a KubeRay RayService.
# Set KVGROVE_API_KEYS, and KVGROVE_CACHE_URL if there is a store, in the nodes' environment.
http_options:
  host: 127.0.0.1 # In Kubernetes, 0.0.0.0.
  port: 8000
applications:
  - name: kvgrove
    route_prefix: /
    import_path: kvgrove.cluster.application:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      replicas: 2
      threads: 1
      memory: 1GB
      precision: portable
