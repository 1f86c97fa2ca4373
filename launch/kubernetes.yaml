# Change the lines marked EDIT, then: kubectl apply -f launch/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: dist-ssl
spec:
  clusterIP: None # headless: it only gives the pods names
  publishNotReadyAddresses: true
  selector:
    job-name: dist-ssl
  ports:
    - name: rendezvous
      port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dist-ssl
spec:
  completionMode: Indexed
  completions: 2 # EDIT: the number of nodes, here, on the next line and in NNODES
  parallelism: 2
  backoffLimitPerIndex: 10
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction is not a failure
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob # a mistake in the config would only happen again
        onExitCodes:
          containerName: train
          operator: In
          values: [2]
  template:
    spec:
      subdomain: dist-ssl
      restartPolicy: Never
      terminationGracePeriodSeconds: 180 # to save and upload; keep it above GRACE_SECONDS
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: train
          image: dist-ssl:0.4.0 # EDIT: where you pushed the image
          args: # EDIT
            - train
            - imagenet/simclr
            - run_dir=s3://my-bucket/runs/simclr
            - data.train=s3://my-bucket/shards
            - data.cache_size=90GB # the scratch volume also holds up to three checkpoints
          envFrom:
            - secretRef: # AWS_* variables, unless the pod's service account has access
                name: bucket
                optional: true
          env:
            - name: NNODES
              value: "2"
            - name: GRACE_SECONDS
              value: "170"
            - name: MASTER_ADDR
              value: dist-ssl-0.dist-ssl
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: NODE_ADDR
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: WANDB_API_KEY # kubectl create secret generic wandb --from-literal=key=...
              valueFrom:
                secretKeyRef:
                  name: wandb
                  key: key
                  optional: true
          securityContext:
            capabilities:
              add: [IPC_LOCK] # EDIT: for RDMA; the baseline and restricted pod policies refuse it
          resources:
            requests: # EDIT: for 8 GPUs
              cpu: "64"
              memory: 256Gi
              ephemeral-storage: 120Gi
            limits:
              nvidia.com/gpu: 8 # EDIT: GPUs per node
              # rdma/hca: 1 # EDIT: on InfiniBand or RoCE, your RDMA device plugin's resource
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
        - name: scratch # the shard cache, compiled kernels, and the run's working copy
          emptyDir:
            sizeLimit: 120Gi
