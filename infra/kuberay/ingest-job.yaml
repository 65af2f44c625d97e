# One ingest, on a cluster that grows to meet it and is gone afterwards. Submitted again, it resumes or refreshes.
#
# For nightly runs under Prefect, set PREFECT_API_URL in settings.yaml and make the entrypoint
# `prefect worker start --pool corpuscle`. The head then stays up, and both groups shrink to nothing between nights.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: corpuscle-ingest
spec:
  entrypoint: corpuscle ingest s3://firm/archive
  backoffLimit: 2  # each try goes on from the batches that the last one finished
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token; KubeRay 1.6 or later makes one
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the driver lives here, and no parser may crowd it out
      template:
        spec:
          serviceAccountName: corpuscle
          restartPolicy: Never
          initContainers: &docling-models
            - name: docling-models
              image: corpuscle:latest
              command: [docling-tools, models, download, layout, tableformer, --output-dir, /models]
              volumeMounts: &models-mount
                - {name: models, mountPath: /models}
          containers:
            - name: ray-head
              image: corpuscle:latest
              envFrom: &shared
                - configMapRef: {name: corpuscle}
              env: &ingest
                - {name: CORPUSCLE_PDF_MODE, value: auto}
                - {name: CORPUSCLE_DOCLING_MODELS, value: /models}
                - {name: CORPUSCLE_CLUSTER_GPUS, value: "4"}  # the embed group's maxReplicas
              volumeMounts: *models-mount
              resources:
                requests: {cpu: "4", memory: 32Gi}  # docs/deployment.md
                limits: {cpu: "4", memory: 32Gi}
          volumes: &models
            - {name: models, emptyDir: {}}
    workerGroupSpecs:
      - groupName: parse
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: corpuscle
            restartPolicy: Never
            initContainers: *docling-models
            containers:
              - name: ray-worker
                image: corpuscle:latest
                envFrom: *shared
                env: *ingest
                volumeMounts: *models-mount
                resources:
                  requests: {cpu: "16", memory: 64Gi}
                  limits: {cpu: "16", memory: 64Gi}
            volumes: *models
      - groupName: embed
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          num-cpus: "1"  # one task at a time; parsing belongs on the cheaper nodes
        template:
          spec:
            serviceAccountName: corpuscle
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            initContainers: *docling-models
            containers:
              - name: ray-worker
                image: corpuscle:latest
                envFrom: *shared
                env: *ingest
                volumeMounts: *models-mount
                resources:
                  requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
            volumes: *models
