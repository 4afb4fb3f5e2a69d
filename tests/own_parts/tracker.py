class Lines:
    def __init__(self, project, settings, folder, first_step, run_id):
        self.file = (folder / f"{project}.txt").open("a")

    def log(self, step, metrics):
        print(step, file=self.file)

    def close(self, failed):
        self.file.close()
