from ulpfreeze.cli import main

main()
