from hiersql.cli import main

main()
