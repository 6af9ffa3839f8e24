from hsgdet.service.cli.app import main

main()
