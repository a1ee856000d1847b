from hvdgluon.cli import main

main()
