from kvstore_hvd.cli import main

main()
