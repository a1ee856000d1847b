# Two nodes of `hvdgluon run --nodes`. This manifest has not run on a cluster.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 40
      containers:
        - name: train
          image: YOUR_IMAGE  # with hvdgluon set up, and train.py
          command: [hvdgluon, run, -n, "8", --nodes, "2", --node-rank, $(RANK_OF_NODE),
                    --master, "train-0.train:29400", --max-restarts, "3", --, python, train.py]
          env:
            - name: RANK_OF_NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: HVDGLUON_SECRET  # kubectl create secret generic train --from-file=secret
              valueFrom: {secretKeyRef: {name: train, key: secret}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: YOUR_SHARED_CLAIM}}
