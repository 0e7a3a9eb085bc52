from train.cli.train import main

raise SystemExit(main())
