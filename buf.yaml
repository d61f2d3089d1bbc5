version: v2
modules:
  # A link there gives protos/ the path that it is imported by, motorpool/protos.
  - path: sdks/include
lint:
  use:
    - STANDARD
  except:
    # A file's path decides its Python module, which is in motorpool.protos.
    - PACKAGE_DIRECTORY_MATCH
breaking:
  # The strictest set: it guards generated code and JSON as well as the wire.
  use:
    - FILE
