from trifocal.cli.main import main

main()
