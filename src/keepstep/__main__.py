from keepstep.cli import main

main()
