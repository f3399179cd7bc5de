# A search as a RayJob, on two GPUs. Untried on a real cluster: see docs/clusters.md.
# It expects an image, a ReadWriteMany claim `cas-home`, and a secret `cas` that holds CAS_STORAGE.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cas-search
spec:
  entrypoint: >-
    cas search --study ptb-large --base bert-large --data ptb --budget 0.5gpu-days
    --ray-address auto
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # It runs the driver, and takes no trials.
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.org/cas-lm:cuda
              env: &env
                - {name: CAS_HOME, value: /var/lib/cas}
                - {name: HF_HOME, value: /var/lib/cas/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom:
                - secretRef: {name: cas}
              resources:
                limits: {cpu: "2", memory: 16Gi}
              volumeMounts: &mounts
                - {name: home, mountPath: /var/lib/cas}
          volumes: &volumes
            - name: home
              persistentVolumeClaim: {claimName: cas-home}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
