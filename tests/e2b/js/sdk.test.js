import assert from 'node:assert/strict'
import { after, before, test } from 'node:test'

import { CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, TimeoutError } from 'e2b'

const timeoutMs = 600_000
const sh = async (target, script) => (await target.commands.run(script, { timeoutMs })).stdout

let sandbox
before(async () => {
  sandbox = await Sandbox.create({ timeoutMs, envs: { WHO: 'js' }, metadata: { 'k y': 'js&+%' } })
})
after(() => sandbox.kill())

test('commands stream, take input and report their exit', async () => {
  assert.equal(await sh(sandbox, 'echo $WHO'), 'js\n')
  await assert.rejects(sh(sandbox, 'exit 3'), (e) => e instanceof CommandExitError && e.exitCode === 3)

  const command = await sandbox.commands.run('tr a b', { background: true, stdin: true, timeoutMs })
  await sandbox.commands.sendStdin(command.pid, 'aaa')
  await sandbox.commands.closeStdin(command.pid)
  assert.equal((await command.wait()).stdout, 'bbb')
  await assert.rejects(sandbox.commands.run('sleep 600', { timeoutMs: 1000 }), TimeoutError)
})

test('a terminal has its size', async () => {
  let shown = ''
  const onData = (data) => (shown += Buffer.from(data))
  const terminal = await sandbox.pty.create({ cols: 99, rows: 31, onData, timeoutMs })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(shown, /31 99/)
})

test('bytes survive each encoding', async () => {
  const data = Uint8Array.from({ length: 700_000 }, (_, index) => index % 251)
  for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
    await sandbox.files.write('dir/a b', new Blob([data]), options)
    assert.deepEqual(await sandbox.files.read('dir/a b', { format: 'bytes', ...options }), data)
  }
  await sandbox.files.write([{ path: 'dir/x/"1"', data: 'one' }, { path: 'dir/empty', data: '' }])
  assert.equal(await sandbox.files.read('dir/x/"1"'), 'one')
  assert.equal(await sandbox.files.read('dir/empty'), '')
  assert.deepEqual((await sandbox.files.list('dir')).map(({ name }) => name), ['a b', 'empty', 'x'])
  assert.match(await sandbox.files.read('/proc/sys/kernel/random/boot_id'), /^[0-9a-f-]{36}\n$/)
  await assert.rejects(sandbox.files.read('missing'), FileNotFoundError)
})

test('a signed URL downloads', async () => {
  await sandbox.files.write('signed', 'signed')
  assert.equal(await (await fetch(await sandbox.downloadUrl('signed'))).text(), 'signed')
})

test('a watch streams changes, also after a snapshot', async () => {
  await sandbox.files.makeDir('watched')
  let onEvent
  const seen = new Promise((resolve) => (onEvent = (event) => event.name === 'a' && resolve(event)))
  const watch = await sandbox.files.watchDir('watched', onEvent, { timeoutMs })
  await Sandbox.deleteSnapshot((await sandbox.createSnapshot()).snapshotId)
  await sh(sandbox, 'touch watched/a')
  assert.equal((await seen).type, 'create')
  await watch.stop()
})

test('a fork is listed, paused, resumed and killed', async () => {
  await sandbox.files.write('inherited', 'inherited')
  const [child] = await sandbox.fork({ timeoutMs })
  await child.pause()
  assert.equal(await child.isRunning(), false)
  const query = { metadata: { 'k y': 'js&+%' }, state: ['paused'] }
  const listed = await Sandbox.list({ query }).nextItems()
  assert.deepEqual(listed.map(({ sandboxId }) => sandboxId), [child.sandboxId])

  const resumed = await Sandbox.connect(child.sandboxId)
  assert.equal(await resumed.files.read('inherited'), 'inherited')
  assert.equal(await resumed.kill(), true)
  await assert.rejects(resumed.getInfo(), SandboxNotFoundError)
})
