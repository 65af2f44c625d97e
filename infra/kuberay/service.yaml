# The service: the API, two shards, and the explorer's model on vLLM. It follows new snapshots by itself.
#
#   kubectl create secret generic corpuscle --from-literal=CORPUSCLE_TOKEN="$(openssl rand -hex 24)"
#
# Most edits to rayClusterConfig make KubeRay start a second cluster beside this one, so leave room for it.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: corpuscle
spec:
  serveConfigV2: |
    applications:
      - name: corpuscle
        route_prefix: /
        import_path: corpuscle.serve.app:build
        args:
          shards: 2
          vllm: Qwen/Qwen3.8-27B-FP8
          vllm_options:
            accelerator_type: H100
            engine_kwargs: {max_model_len: 65536}
        # These replicas reserve no CPU, so without a selector Ray may put them on the head or on a GPU node,
        # which have no disk for the cache. List one entry for each shard.
        deployments:
          - name: api
            ray_actor_options: &query-group
              num_cpus: 0
              label_selector: {corpuscle-group: query}
          - {name: shard-0, ray_actor_options: *query-group}
          - {name: shard-1, ray_actor_options: *query-group}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token; KubeRay 1.6 or later makes one
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: corpuscle
          restartPolicy: Never
          containers:
            - name: ray-head
              image: corpuscle:vllm
              envFrom: &shared
                - configMapRef: {name: corpuscle}
                - secretRef: {name: corpuscle}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 30Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: query
        labels: {corpuscle-group: query}
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: corpuscle
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: corpuscle:vllm
                envFrom: *shared
                env:
                  - {name: CORPUSCLE_CACHE_SIZE, value: 100GB}
                resources:
                  requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 120Gi}
                  limits: {cpu: "8", memory: 32Gi}
      - groupName: llm
        replicas: 1
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: corpuscle
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: corpuscle:vllm
                envFrom: *shared
                resources:
                  requests: {cpu: "8", memory: 96Gi, nvidia.com/gpu: "1", ephemeral-storage: 100Gi}
                  limits: {cpu: "8", memory: 96Gi, nvidia.com/gpu: "1"}
