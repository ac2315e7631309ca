# Mixtral-8x7B as two shards behind HAProxy, on port 8000 of this machine's loopback:
#
#   MODEL=/srv/models/mixtral MOED_API_KEY=... docker compose -f config/deploy/compose.yaml up
#
# The containers see only the folder MODEL, so no link in it may lead outside it. For a model in
# the Hugging Face cache, set MODEL to the whole cache, and MODEL_SUBFOLDER to the snapshot in it:
#
#   MODEL=~/.cache/huggingface/hub MODEL_SUBFOLDER=models--OWNER--NAME/snapshots/COMMIT
#
# For another model than Mixtral, `moed inspect MODEL --nodes N` gives each shard's --layers, and
# with --haproxy it writes haproxy.cfg. To run two replicas of shard 0, add --scale moed-0=2.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-shard: &shard
  <<: *confined
  build: ../..
  environment:
    MOED_API_KEY: ${MOED_API_KEY:?choose a key for clients to send}
  volumes: ["${MODEL:?name the folder that holds the model}:/model:ro"]
  stop_grace_period: 15s

services:
  moed-0:
    <<: *shard
    command: [serve, "/model/${MODEL_SUBFOLDER:-}", --layers, 0-15]
  moed-1:
    <<: *shard
    command: [serve, "/model/${MODEL_SUBFOLDER:-}", --layers, 16-31]
  proxy:
    <<: *confined
    image: haproxy:3.0
    environment:
      MOED_PROXY_BIND: ":8000"
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:8000:8000"]
