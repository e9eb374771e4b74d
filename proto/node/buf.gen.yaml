version: v2
inputs:
  - directory: ..
plugins:
  - local: protoc-gen-es
    out: src
    opt: [target=ts, import_extension=js]
