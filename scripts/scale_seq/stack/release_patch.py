"""The generated first patch of each series, which tells the server its release."""

from scale_seq.git import TOOL_EMAIL, TOOL_NAME, blob_id
from scale_seq.stack.patch import PACKAGE_PREFIX, RELEASE_PATCH, Patch

RELEASE_MODULE = "srt/scale_seq/compat/release.py"


def release_patch(version: str) -> Patch:
    path = PACKAGE_PREFIX + RELEASE_MODULE
    source = f'"""The sglang release that the stack was applied to."""\n\nRELEASE = "{version}"\n'
    added = [f"+{line}" for line in source.splitlines(keepends=True)]
    mail = f"""\
From {"0" * 40} Mon Sep 17 00:00:00 2001
From: {TOOL_NAME} <{TOOL_EMAIL}>
Date: Sat, 1 Jan 2000 00:00:00 +0000
Subject: release: say that this is sglang {version}

Why: the hook table and compat/ choose by release, and a source tree or a
fork does not state a version that can be relied on. `scale-seq export`
generates this patch.

Drop when: the stack supports one release only.

diff --git a/{path} b/{path}
new file mode 100644
index {"0" * 40}..{blob_id(source.encode())}
--- /dev/null
+++ b/{path}
@@ -0,0 +1,{len(added)} @@
{"".join(added)}"""
    return Patch(f"{version}/{RELEASE_PATCH}", mail.encode())
