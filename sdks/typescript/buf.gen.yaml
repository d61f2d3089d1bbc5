# Paths are from the repository's root.
version: v2
clean: true
plugins:
  - local: sdks/typescript/node_modules/.bin/protoc-gen-es
    out: sdks/typescript/gen
    opt:
      - target=ts
      - import_extension=js
