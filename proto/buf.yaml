version: v2
modules:
  - path: .
    includes:
      - hookproof
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
