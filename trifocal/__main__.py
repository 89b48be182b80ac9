from trifocal.cli import main

main()
