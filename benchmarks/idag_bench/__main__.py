from idag_bench.cli import main

main()
