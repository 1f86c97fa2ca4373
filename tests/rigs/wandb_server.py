"""A stand-in for W&B's service, on loopback."""

import gzip
import json
import re
from collections import defaultdict

from tests.rigs.servers import Loopback


class WandbServer(Loopback):
    """Enough for the real client. While `down`, it answers 503."""

    def __init__(self):
        self.down = False
        self.refused = 0
        self.history = defaultdict(dict)  # run id -> line number -> row
        self.runs = {}
        self.received = []
        super().__init__()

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
            part = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            for number, line in enumerate(part.get("content", []), part.get("offset", 0)):
                self.history[request.path.split("/")[-2]][number] = json.loads(line)
        return request.reply(
            200, json.dumps(result).encode(), [("Content-Type", "application/json")]
        )

    def _graphql(self, query, variables=None, **_):
        name = (variables or {}).get("name")
        project = {"name": "dist-ssl", "entity": {"name": "team"}}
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
                    {"name": it, "uploadUrl": f"{self.url}/up/{it}"} for it in variables["files"]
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
