from orarl.tasks import Task


class Backwards(Task):
    name = "backwards"
    instruction = "say the word"
    max_new_tokens = 7

    def oracle(self, record):
        return " ".join(reversed(record.answer.split()))

    def score(self, response, record):
        wanted = self.oracle(record).split()
        share = sum(ours == theirs for ours, theirs in zip(response.split(), wanted, strict=False)) / len(wanted)
        return {"overall": share, "accuracy": float(share == 1)}
