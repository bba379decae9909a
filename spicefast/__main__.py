from spicefast.cli import main

main()
