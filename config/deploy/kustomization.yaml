# Write a key into the file api-key, name your image below, then: kubectl apply -k config/deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kubernetes.yaml]
images:
  - {name: moed, newName: registry.example.com/moed, newTag: 0.1.0}
# Kustomize adds a hash of the contents to the names of this Secret and this ConfigMap. So a change
# to api-key or haproxy.cfg restarts the pods that use it.
secretGenerator:
  - {name: moed-key, files: [api-key]}
configMapGenerator:
  - {name: moed-proxy, files: [haproxy.cfg]}
