from oomcast.frontend.cli.main import main

main()
