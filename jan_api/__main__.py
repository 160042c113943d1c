from jan_api.cli.main import main

main(prog_name="jan-api")
