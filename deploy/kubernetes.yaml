# One job with its own cluster, for the Dask operator. docs/clusters.md says what to change and which secrets it needs.
# Each object is an item of one list, so that they can share the parts that are marked with &.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: mapper}
    data:
      DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
      DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /tls/ca.pem
      DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /tls/cert.pem
      DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /tls/key.pem
      DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /tls/cert.pem
      DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /tls/key.pem
      DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /tls/cert.pem
      DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /tls/key.pem

  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: mapper}
    spec:
      podSelector: &members
        matchLabels: {dask.org/cluster-name: mapper}
      ingress:
        - from: [{podSelector: *members}]

  - apiVersion: kubernetes.dask.org/v1
    kind: DaskJob
    metadata: {name: mapper}
    spec:
      job:
        spec:
          restartPolicy: OnFailure  # the same command resumes
          securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          volumes: &volumes
            - {name: tls, secret: {secretName: mapper-tls, defaultMode: 288}}  # 0440
          containers:
            - name: mapper
              image: mapper:cpu
              args: [
                mapper, map, "s3://BUCKET/lidar", --model, "s3://BUCKET/model", -o, "s3://BUCKET/map",
                --device, cuda, --wait, "1800", --scheduler, "tls://mapper-scheduler:8786",
              ]
              envFrom: &settings
                - &tls {configMapRef: {name: mapper}}
                - secretRef: {name: mapper-storage}
              volumeMounts: &mounts
                - {name: tls, mountPath: /tls, readOnly: true}
              resources: &small
                requests: {cpu: "1", memory: 2Gi}
      cluster:
        spec:
          scheduler:
            spec:
              securityContext: *user
              volumes: *volumes
              containers:
                - name: scheduler
                  image: mapper:cpu
                  args: [dask, scheduler, --protocol, tls, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
                  envFrom: [*tls]
                  volumeMounts: *mounts
                  resources: *small
                  ports:
                    - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            service:
              type: ClusterIP
              selector: {dask.org/cluster-name: mapper, dask.org/component: scheduler}
              ports:
                - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
          worker:
            replicas: 10
            spec:
              securityContext: *user
              volumes: *volumes
              containers:
                - name: workers
                  image: mapper:cpu
                  args: &workers [
                    dask, worker, "tls://mapper-scheduler:8786", --nworkers, "8", --nthreads, "1",
                    --memory-limit, "0", --no-dashboard, --dashboard-address, "127.0.0.1:0",
                  ]
                  envFrom: *settings
                  volumeMounts: *mounts
                  resources: &eight-cores
                    requests: {cpu: "8", memory: 12Gi}
                    limits: {memory: 12Gi}

  # For a regression, delete this item, and `--device, cuda` above.
  - apiVersion: kubernetes.dask.org/v1
    kind: DaskWorkerGroup
    metadata: {name: mapper-gpu}
    spec:
      cluster: mapper
      worker:
        replicas: 2
        spec:
          securityContext: *user
          volumes: *volumes
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          # The containers of a pod have one address, so these CPU workers feed this GPU.
          containers:
            - name: gpu
              image: mapper:cuda
              args: [
                dask, cuda, worker, "tls://mapper-scheduler:8786", --resources, GPU=1,
                --memory-limit, "0", --no-dashboard, --dashboard-address, "127.0.0.1:0",
              ]
              envFrom: [*tls]
              volumeMounts: *mounts
              resources:
                requests: {cpu: "2", memory: 12Gi}
                limits: {nvidia.com/gpu: "1"}
            - name: workers
              image: mapper:cpu
              args: *workers
              envFrom: *settings
              volumeMounts: *mounts
              resources: *eight-cores
