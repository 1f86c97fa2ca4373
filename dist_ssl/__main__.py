from dist_ssl.cli import main

main()
