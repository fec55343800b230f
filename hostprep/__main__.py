from hostprep.cli.main import main

main()
