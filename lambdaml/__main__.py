from lambdaml.cli import main

raise SystemExit(main())
