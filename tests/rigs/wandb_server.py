"""A stand-in for W&B's service, on loopback."""

import gzip
import json
import re
from collections import defaultdict

from tests.rigs.servers import Loopback


def steps_with(history, name):
    return [row["step"] for row in history.values() if name in row]


class WandbServer(Loopback):
    """Enough for the real client. While `down`, it answers 503. `stopped` is the Stop button."""

    def __init__(self):
        self.down = False
        self.stopped = False
        self.refused = 0
        self.endings = defaultdict(dict)  # run id -> exitcode and preempting
        self.history = defaultdict(dict)  # run id -> line number -> row
        self.runs = {}
        self.received = []
        super().__init__()
        self.env = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}

    def answer(self, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if self.down:
            self.refused += 1
            return request.reply(503)
        body = gzip.decompress(body) if request.headers.get("Content-Encoding") == "gzip" else body
        self.received.append(body)
        result = {}
        if request.path.endswith("/graphql"):
            result = {"data": self._graphql(**json.loads(body))}
        elif request.path.endswith("/file_stream"):
            sent, run = json.loads(body), request.path.split("/")[-2]
            self.endings[run] |= {
                key: sent[key] for key in ("exitcode", "preempting") if key in sent
            }
            result = {"stopped": self.stopped}
            part = sent.get("files", {}).get("wandb-history.jsonl", {})
            for number, line in enumerate(part.get("content", []), part.get("offset", 0)):
                self.history[run][number] = json.loads(line)
        return request.reply(
            200, json.dumps(result).encode(), [("Content-Type", "application/json")]
        )

    def _graphql(self, query, variables=None, **_):
        variables = variables or {}
        name = variables.get("name")
        entity = {"name": variables.get("entity") or "team"}
        project = {"name": variables.get("project") or "dist-ssl", "entity": entity}
        match re.search(r"(?:query|mutation)\s+(\w*)", query)[1]:
            case "UpsertBucket":
                if name:
                    self.runs.setdefault(name, {}).update({k: v for k, v in variables.items() if v})
                bucket = {"id": name or variables["id"], "name": name, "project": project}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "RunResumeStatus":
                return {"model": {**project, "bucket": self._resume_status(name)}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/up/{name}"}
                    for name in variables["files"]
                ]
                return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        lines = [json.dumps(row) for row in self.history[name].values()]
        return {
            "id": name,
            "name": name,
            "config": self.runs[name].get("config", "{}"),
            "summaryMetrics": "{}",
            "historyLineCount": len(lines),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps(lines[-1:]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }
