from scale_seq.cli import main

main(prog_name="scale-seq")
