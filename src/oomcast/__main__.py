from oomcast.cli.main import main

main()
