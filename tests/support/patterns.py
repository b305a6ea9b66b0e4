"""Code as models write it, and what must hold of its state after a run has been resumed."""

from dataclasses import dataclass
from textwrap import dedent


@dataclass
class Pattern:
    """`seen` is an expression that must come out as it did at the end of `code`, and `then` is code
    that must run after it. No checkpoint holds `unsaved`; running again changes `changed` of them.
    `earlier` is run in the step before."""

    code: str
    seen: str = "None"
    then: str = ""
    unsaved: tuple = ()
    changed: tuple = ()
    earlier: str = ""

    def __post_init__(self):
        self.code, self.then, self.earlier = map(dedent, (self.code, self.then, self.earlier))


# `fresh()` gives a value that running again does not reproduce.
PRELUDE = "def fresh():\n    with open('/dev/urandom', 'rb') as f: return f.read(8).hex()\n"

STANDARD = {
    "working directory": Pattern("import os\nos.mkdir('job'); os.chdir('job')", "os.getcwd()"),
    "plain data": Pattern(
        "rows = [{'id': fresh(), 'n': n, 'z': 1j, 'b': b'\\xff'} for n in range(3)]; huge = 7 ** 999",
        "rows, huge",
    ),
    "date": Pattern(
        "import subprocess\ndone = subprocess.run(['date', '+%s%N'], capture_output=True)",
        "done",
    ),
    "finished process": Pattern(
        """
        import subprocess
        with subprocess.Popen(['date', '+%N'], stdout=subprocess.PIPE, text=True) as process:
            nanos = process.stdout.read()
        """,
        "nanos, process.returncode, process.pid",
    ),
    "uuid1 and times": Pattern(
        """
        import datetime, time, uuid, zoneinfo
        ident, stamp, began = uuid.uuid1(), datetime.datetime.now(datetime.timezone.utc), time.monotonic()
        """,
        "ident, stamp, began",
        "assert time.monotonic() >= began and stamp.tzinfo is datetime.timezone.utc",
    ),
    "archives": Pattern(
        """
        import gzip, hashlib, pathlib, tarfile, zipfile
        pathlib.Path('member').write_text(fresh())
        with tarfile.open('a.tar.gz', 'w:gz') as tar: tar.add('member')
        with zipfile.ZipFile('a.zip', 'w') as archive: archive.write('member')
        with gzip.open('a.gz', 'wt') as packed: packed.write(fresh())
        """,
        "[hashlib.sha1(pathlib.Path(p).read_bytes()).hexdigest() for p in ('a.tar.gz', 'a.zip', 'a.gz')]",
    ),
    "folders and links": Pattern(
        """
        import os, pathlib
        os.makedirs('tree/empty'); leaf = pathlib.Path('tree', fresh()); leaf.write_text(fresh())
        leaf.chmod(0o500); os.symlink(leaf.name, 'tree/link'); os.link(leaf, 'tree/twin')
        os.chmod('tree', 0o555)
        """,
        "sorted(os.listdir('tree')), open('tree/link').read(), leaf.stat().st_mode, "
        "leaf.stat().st_mtime_ns, leaf.stat().st_nlink, os.stat('tree').st_mode",
    ),
    "outputs": Pattern(
        "with open('/outputs/report.txt', 'w') as report: report.write(fresh())",
        "open('/outputs/report.txt').read(), report.closed, report.name, report.mode",
    ),
    "temporary names": Pattern(
        """
        import os, subprocess, tempfile
        scratch = tempfile.TemporaryDirectory()
        with tempfile.NamedTemporaryFile('w', delete=False, dir=scratch.name) as named: named.write(fresh())
        made = subprocess.check_output(['mktemp'], text=True).strip()
        """,
        "named.name, open(named.name).read(), made, os.path.exists(made)",
    ),
    "csv": Pattern(
        """
        import csv, io
        with open('t.csv', 'w', newline='') as table:
            writer = csv.DictWriter(table, ['k']); writer.writeheader(); writer.writerow({'k': fresh()})
        with open('t.csv') as table:
            reader = csv.DictReader(table); records = list(reader)
        text = io.StringIO(); lines = csv.writer(text, delimiter=';'); lines.writerow([fresh(), 1])
        csv.field_size_limit(999_999)
        """,
        "records, reader.fieldnames, reader.reader.line_num, text.getvalue(), csv.field_size_limit()",
        "lines.writerow([1, 2]); assert text.getvalue().endswith('1;2\\r\\n')",
    ),
    "sets' order": Pattern(
        """
        words = {fresh() for _ in range(300)}
        for word in list(words)[::3]: words.discard(word)
        numbers = set(range(0, 4000, 8)) - set(range(0, 3900, 8)) | {64, 0, 32}
        shrunk = set(range(1000)); shrunk -= set(range(990)); shrunk |= {3, 2051}
        nested = {'s': {(n, fresh()) for n in range(40)}}
        """,
        "list(words), list(numbers), list(shrunk), list(nested['s'])",
    ),
    "shared references": Pattern(
        "inner = [fresh()]; outer = {'a': inner, 'b': [inner, {}]}; alias = inner; deep = outer['b'][1]",
        "outer",
        "assert alias is inner is outer['a'] is outer['b'][0] and deep is outer['b'][1]",
    ),
    "cycles": Pattern(
        "ping = {'id': fresh()}; pong = [ping]; ping['pong'] = pong; pong.append(pong)",
        "ping",
        "assert ping['pong'] is pong is pong[1] and pong[0] is ping",
    ),
    "live globals": Pattern(
        """
        rate = 2
        def scale(x, by=fresh(), *, plus: int = 1):
            'Scales.'
            global calls
            calls = x
            return x * rate + plus
        """,
        "scale(3), scale.__defaults__, scale.__doc__, scale.__annotations__",
        """
        import inspect
        rate = 10
        assert scale(4) == 41 and calls == 4 and 'Scales' in inspect.getsource(scale)
        """,
    ),
    "closures": Pattern(
        """
        def counter():
            log = [fresh()]; count = 0
            def up():
                nonlocal count
                count += 1
                return count
            def fact(n): return n * fact(n - 1) if n else 1
            return up, lambda: (count, log), fact
        up, peek, fact = counter(); up()
        """,
        "peek(), fact(5)",
        "assert up() == 2 == peek()[0]",
    ),
    "decorators": Pattern(
        """
        import contextlib, functools, json
        def logged(f):
            @functools.wraps(f)
            def wrapper(*a, **k): return ['logged', f(*a, **k)]
            return wrapper
        dumps = logged(json.dumps); pretty = functools.partial(dumps, indent=1)
        @contextlib.contextmanager
        def managed(): yield 5
        @functools.singledispatch
        def show(x): return 'any'
        @show.register
        def _(x: int): return 'int'
        """,
        "pretty([1]), show(1), show('')",
        "with managed() as five: assert five == 5",
    ),
    "caches": Pattern(
        """
        import functools
        @functools.lru_cache(maxsize=3)
        def token(name, kind=0): return fresh()
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        typed = functools.lru_cache(typed=True)(lambda *a, **k: fresh())
        """,
        "token('a'), token('b', kind=2), fib(80), typed(1), typed(1.0), typed(1, 2, k=3)",
    ),
    "classes": Pattern(
        """
        import abc, functools
        shapes = []
        class Shape(abc.ABC):
            made = 0
            def __init_subclass__(cls, tag): shapes.append((tag, cls))
            def __init__(self): Shape.made += 1; self.__id = fresh()
            @abc.abstractmethod
            def area(self): ...
            @property
            def id(self): return self.__id
            @functools.cached_property
            def label(self): return fresh()
            @classmethod
            def unit(cls): return cls(1)
            @staticmethod
            def sides(): return 4
        class Square(Shape, tag='sq'):
            def __init__(self, side): super().__init__(); self.side = side
            def area(self): return self.side ** 2
        square = Square(3); measure = square.area
        """,
        "square.id, square.label, measure(), Shape.made, shapes, Square.sides()",
        """
        assert type(square) is Square is shapes[0][1] and isinstance(square, Shape)
        assert Square.unit().area() == 1 and Shape.__abstractmethods__ == {'area'}
        assert measure.__self__ is square
        """,
    ),
    "redefined class": Pattern(
        "class Thing: v = 1\nold = Thing()\nclass Thing: v = 2\nnew = Thing()",
        "old.v, new.v, isinstance(old, Thing), isinstance(new, Thing)",
    ),
    "dataclasses": Pattern(
        """
        import dataclasses, typing
        @dataclasses.dataclass(order=True)
        class Order:
            id: str
            tags: typing.List['str'] = dataclasses.field(default_factory=list)
        @dataclasses.dataclass(frozen=True, slots=True)
        class Key: n: str
        order = Order(fresh()); by_key = {Key(fresh()): order}
        """,
        "order, by_key, dataclasses.asdict(order), dataclasses.replace(order, id='x'), Order('y')",
        "assert by_key[Key(next(iter(by_key)).n)] is order < Order('z')",
    ),
    "enums": Pattern(
        """
        import enum
        class Status(enum.Enum):
            NEW = enum.auto(); PAID = enum.auto()
            def done(self): return self is Status.PAID
        class Colour(str, enum.Enum): RED = 'red'
        Right = enum.IntFlag('Right', 'R W')
        status = {Status.PAID: [Colour.RED, Right.R | Right.W, fresh()]}
        """,
        "status, list(Status), Status(1), Status['PAID'].done(), Colour('red') == 'red'",
        "assert status[Status.PAID][0] is Colour.RED and Right.W in status[Status.PAID][1]",
    ),
    "named tuples and typing": Pattern(
        """
        import collections, typing
        Point = collections.namedtuple('Point', 'x y', defaults=[0])
        class Pair(typing.NamedTuple): left: str; right: int = 1
        class Movie(typing.TypedDict): name: str
        T = typing.TypeVar('T'); UserId = typing.NewType('UserId', int)
        class Box(typing.Generic[T]): pass
        points = [Point(fresh()), Pair(fresh())]
        """,
        "points, points[0]._replace(y=2), Pair('a')._asdict(), Movie(name='m'), Box[int], UserId(1)",
        "assert type(points[0]) is Point and type(points[1]) is Pair",
    ),
    "collections": Pattern(
        """
        import array, collections, fractions, heapq, itertools, types
        groups = collections.defaultdict(lambda: collections.Counter()); groups[fresh()]['a'] += 1
        recent = collections.deque([fresh()], 2); keys = groups.keys(); ids = itertools.count(5); next(ids)
        odd = [array.array('d', [1]), fractions.Fraction(1, 3), types.SimpleNamespace(a=fresh()), range(3)]
        rest = iter([1, 2, 3]); next(rest); squares = map(lambda n: n * n, [1, 2])
        """,
        "dict(groups), recent, list(keys), odd, ids",
        "groups['new']['b'] += 1; assert 'new' in keys and [*rest, *squares] == [2, 3, 1, 4]",
    ),
    "attribute tricks": Pattern(
        """
        class Config(dict):
            __getattr__ = dict.__getitem__
        class Proxy:
            def __init__(self, target): self.target = target
            def __getattr__(self, name): return getattr(self.target, name)
        class Slotted: __slots__ = ('a', 'b')
        proxy = Proxy(fresh()); config = Config(k=fresh()); slotted = Slotted(); slotted.a = fresh()
        """,
        "proxy.upper(), config.k, slotted.a, hasattr(slotted, 'b')",
    ),
    "exceptions": Pattern(
        """
        class Declined(Exception):
            def __init__(self, code, why): super().__init__(f'{code}: {why}'); self.code = code
        errors = [ToolError('no', 'denied')]
        for attempt in (lambda: open(fresh()), lambda: __import__('json').loads('{')):
            try: attempt()
            except Exception as caught: errors.append(caught)
        errors.append(Declined(402, fresh()))
        """,
        "[(type(e), str(e)) for e in errors], errors[0].code, errors[1].filename, errors[3].code",
    ),
    "regular expressions": Pattern(
        """
        import re
        digits = re.compile(r'(?P<n>\\d+)'); found = digits.search('a 12 ' + fresh())
        every = list(digits.finditer('1 22 333'))
        """,
        "found['n'], found.string, [m.span() for m in every]",
    ),
    "imports": Pattern(
        """
        import os.path, xml.etree.ElementTree, urllib.parse as links
        from math import *
        from os import environ
        from random import choice
        from time import sleep, time as now
        root = xml.etree.ElementTree.fromstring(f'<a id="{fresh()}"><b/></a>')
        """,
        "xml.etree.ElementTree.tostring(root), links.quote('a b'), floor(pi)",
        "assert environ is os.environ and now() > 0 and choice.__self__ is __import__('random')._inst",
    ),
    "tools in variables": Pattern(
        "actions = {'find': lookup, 'end': final_answer, 'say': print}",
        then="assert actions['find'] is lookup and actions['find'](1)['echo'] == {'key': 1}",
    ),
    "own module": Pattern(
        """
        with open('helper.py', 'w') as source:
            source.write('import email.mime.text\\nopen("imports", "a").write("x")\\nseen = []\\n'
                         'class Note: pass\\ndef add(x):\\n    seen.append(x)\\n    return len(seen)')
        import os, sys; sys.path.append(os.getcwd())
        import helper
        from helper import add
        add(fresh()); note = helper.Note()
        """,
        "helper.seen, open('imports').read(), helper.email.mime.text.__name__",
        "assert add(1) == 2 == len(helper.seen) and type(note) is helper.Note",
    ),
    "seeded random": Pattern(
        """
        import random
        random.seed(fresh()); random.random(); dice = random.Random(fresh())
        """,
        "hash(random.getstate()[1]), hash(dice.getstate()[1])",
    ),
    "process settings": Pattern(
        """
        import os, subprocess, sys
        os.environ['STAGE'] = fresh(); del os.environ['USER']; sys.path.append('/tmp/lib')
        sys.setrecursionlimit(3000); os.umask(0o027)
        """,
        "os.environ['STAGE'], subprocess.getoutput('echo $STAGE $USER'), '/tmp/lib' in sys.path, "
        "sys.getrecursionlimit(), os.umask(0o027)",
    ),
    "library settings": Pattern(
        """
        import logging, signal, socket, string, sys, warnings
        socket.setdefaulttimeout(77); string.api_key = fresh()
        warnings.filterwarnings('error', 'stop.*', UserWarning)
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format='log %(message)s')
        logger = logging.getLogger('job')
        def on_alarm(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, on_alarm)
        """,
        "decimal.Decimal(1) / 3, socket.getdefaulttimeout(), string.api_key, "
        "[f for f in warnings.filters if f[0] == 'error'], logger.isEnabledFor(logging.INFO)",
        """
        assert signal.getsignal(signal.SIGALRM) is on_alarm and logger is logging.getLogger('job')
        assert [handler.stream for handler in logging.root.handlers] == [sys.stdout]
        """,
        earlier="import decimal\ndecimal.getcontext().prec = 6",
    ),
    "as_completed": Pattern(
        """
        from concurrent.futures import ThreadPoolExecutor, as_completed
        pool = ThreadPoolExecutor(4)
        futures = {pool.submit(lambda n: (lookup(n)['echo'], fresh()), n): n for n in range(4)}
        arrived = [future.result() for future in as_completed(futures)]
        with ThreadPoolExecutor() as spent: mapped = spent.map(abs, [-1]); mapped_list = list(mapped)
        """,
        "arrived, [future.result() for future in futures], list(mapped)",
        "assert pool.submit(abs, -2).result() == 2",
    ),
    "joined threads": Pattern(
        """
        import queue, threading
        lock, results, ready = threading.Lock(), queue.Queue(), threading.Event()
        def produce():
            with lock: results.put(fresh())
        threads = [threading.Thread(target=produce, name=f'p{n}') for n in range(3)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        ready.set()
        """,
        "results.queue, [(t.name, t.is_alive()) for t in threads], ready.is_set()",
        "thread.join(); produce(); assert results.qsize() == 4 and results.get(timeout=1)",
    ),
    "multiprocessing": Pattern(
        """
        import concurrent.futures, multiprocessing, os
        def where(_): return os.getpid(), fresh()
        with multiprocessing.get_context('fork').Pool(2) as workers: places = workers.map(where, range(2))
        with concurrent.futures.ProcessPoolExecutor(1) as processes: places += processes.map(where, [0])
        helper_process = multiprocessing.get_context('fork').Process(target=fresh); helper_process.start(); helper_process.join()
        """,
        "places, helper_process.exitcode, helper_process.is_alive(), helper_process.pid",
    ),
    "asyncio": Pattern(
        """
        import asyncio
        gate = asyncio.Semaphore(1)
        async def fetch(n):
            async with gate:
                await asyncio.sleep(0)
                return n, fresh()
        tasks = [asyncio.create_task(fetch(n)) for n in range(3)]
        fetched = await asyncio.gather(*tasks)
        """,
        "fetched, [task.result() for task in tasks]",
        "assert len(await asyncio.gather(fetch(1), fetch(2), tasks[0])) == 3",
    ),
    "timeout that fired": Pattern(
        """
        import asyncio
        slow = asyncio.ensure_future(asyncio.sleep(60))
        try: late = await asyncio.wait_for(slow, 0.001)
        except asyncio.TimeoutError: late = fresh()
        """,
        "late, slow.cancelled()",
    ),
    "closed database": Pattern(
        """
        import sqlite3
        shop = sqlite3.connect('shop.db'); shop.row_factory = sqlite3.Row; cursor = shop.cursor()
        cursor.execute('create table t as select random() as r'); shop.commit()
        row = cursor.execute('select r from t').fetchone(); shop.close()
        """,
        "row['r'], sqlite3.connect('shop.db').execute('select r from t').fetchall()",
    ),
    "large values": Pattern(
        "blob = bytearray(fresh().encode() * 20_000); many = [{'n': n} for n in range(5000)]\n"
        "for n in range(50): open(f'/tmp/page{n}', 'w').write(fresh() * 200)",
        "hash(bytes(blob)), many[-1], hash(str([open(f'/tmp/page{n}').read() for n in range(50)]))",
    ),
    "open database": Pattern(
        """
        import sqlite3
        db = sqlite3.connect(':memory:'); db.execute('create table t as select 1 n union select 2')
        pending = db.execute('select n from t'); pending.fetchone()
        drawn = db.execute('select random()').fetchone()
        """,
        "drawn",
        "assert pending.fetchall() == [(2,)] and db.execute('select sum(n) from t').fetchone() == (3,)",
        unsaved=("db", "pending"),
    ),
    "database of random rows": Pattern(
        "import sqlite3\nlots = sqlite3.connect(':memory:'); lots.execute('create table t as select random()')",
        unsaved=("lots",),
        changed=("lots",),
    ),
    "open database file": Pattern(
        """
        import sqlite3
        ledger = sqlite3.connect('ledger.db'); ledger.execute('create table t as select 5'); ledger.commit()
        """,
        then="assert ledger.execute('select * from t').fetchall() == [(5,)]",
        unsaved=("ledger",),
    ),
    "object with a connection": Pattern(
        "store = Store('same'); other_store = Store(fresh())",
        "history",
        "assert type(store) is Store and store.log is history and store.db.execute('select 1')",
        unsaved=("store", "other_store"),
        changed=("other_store",),
        earlier="""
        import abc, dataclasses, enum, sqlite3
        class Mode(enum.Enum): FAST = 'fast'
        @dataclasses.dataclass
        class Options: name: str = 'name'; mode: Mode = Mode.FAST
        class Store(abc.ABC):
            'Stores.'
            def __init__(self, tag):
                self.db, self.tag, self.log, self.options = sqlite3.connect(':memory:'), tag, history, Options()
        history = ['opened', {'opened': 'tag'}]
        """,
    ),
    "generators": Pattern(
        """
        steady = pages([1, 2, 3]); next(steady); fickle = pages([fresh(), fresh()]); first = next(fickle)
        used_up = pages([1]); list(used_up)
        """,
        "first, list(used_up)",
        "assert list(steady) == [2, 3]",
        unsaved=("steady", "fickle"),
        changed=("fickle",),
        earlier="def pages(source):\n    for n in source: yield n",
    ),
    "open files": Pattern(
        """
        open('lines', 'w').write('a\\nb\\n'); reading = open('lines'); next(reading)
        journal = open('journal', 'w'); journal.write('one '); journal.flush(); journal.write('two ')
        draft = open('draft', 'w'); draft.write(fresh()); draft.buffer.raw.seek(int(fresh()[:4], 16))
        """,
        "open('journal').read(4)",
        """
        journal.write('three'); journal.close()
        assert open('journal').read() == 'one two three' and reading.read() == 'b\\n'
        """,
        unsaved=("reading", "journal", "draft"),
        changed=("draft",),
    ),
    "hashes": Pattern(
        "import hashlib\nsame_hash = hashlib.sha256(b'a'); other_hash = hashlib.md5(fresh().encode())",
        "same_hash.name if 'same_hash' in dir() else 'sha256'",
        "assert same_hash.digest() == hashlib.sha256(b'a').digest()",
        unsaved=("same_hash", "other_hash"),
        changed=("other_hash",),
    ),
    "waiting thread": Pattern(
        "server = threading.Thread(target=serve, args=(jobs,), daemon=True); server.start()\n"
        "while not jobs.not_empty._waiters or jobs.mutex.locked(): pass",
        earlier="""
        import queue, threading
        jobs, replies = queue.Queue(), queue.Queue()
        def serve(jobs):
            while True: replies.put(jobs.get() * 2)
        """,
        then="jobs.put(4); assert replies.get(timeout=60) == 8",
        unsaved=("server", "background threads"),
    ),
    "running process": Pattern(
        "import subprocess\ncat = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)",
        then="assert cat.communicate(b'hi')[0] == b'hi'",
        unsaved=("cat", "background processes"),
    ),
}

DATA = {
    "arrays": Pattern(
        """
        import numpy as np
        grid = np.frombuffer(bytes.fromhex(fresh()) * 2000, 'u1').reshape(100, -1) * 1.0
        column = grid[::2, 3]; turned = grid.T; peak = grid.max(); days = np.arange(3).astype('M8[D]')[1:]
        mixed = np.array([fresh(), None]); masked = np.ma.masked_less(np.arange(3), 1)
        """,
        "grid.sum(), column.tolist(), turned.shape, peak, days, mixed, masked",
        "column[1] = -1; assert grid[2, 3] == -1 == turned[3, 2] and type(peak) is np.float64",
    ),
    "numpy settings": Pattern(
        """
        import numpy as np
        np.random.seed(int(fresh()[:6], 16)); rng = np.random.default_rng(int(fresh(), 16))
        halve = np.vectorize(lambda x: x / 2)
        """,
        "np.random.get_state()[1][:4], rng.bit_generator.state, np.ones(1) / 3, np.geterr(), halve([1])",
        earlier="import numpy as np\nnp.set_printoptions(precision=2); np.seterr(divide='raise')",
    ),
    "data frames": Pattern(
        """
        import pandas as pd
        frame = pd.DataFrame({'k': pd.Categorical(list('aab')), 'id': [fresh() for _ in range(3)],
                              'x': [1.5, None, 3], 'at': pd.date_range('2020', periods=3, tz='UTC')})
        grouped = frame.groupby('k', observed=True); xs = frame['x']; same_frame = frame
        for _, line in frame.iterrows(): pass
        frame.to_csv('frame.csv'); pd.set_option('display.max_rows', 7); pd.options.display.width = 55
        """,
        "frame.to_json(), frame.dtypes, grouped['x'].sum(), xs, line, pd.read_csv('frame.csv').id, "
        "pd.options.display.max_rows, pd.options.display.width",
        "assert same_frame is frame; frame.loc[0, 'x'] = 9; assert frame.x.sum() == 12",
    ),
    "figures": Pattern(
        """
        import hashlib, io
        import matplotlib.pyplot as plt
        plt.style.use('ggplot'); plt.rcParams['font.size'] = 7
        fig, axes = plt.subplots(1, 2, num=4, figsize=(2, 1)); axes[0].bar(['a'], [2]); axes[1].set_title(fresh())
        plt.figure(2, figsize=(1, 1)); plt.plot([1, 2]); plt.title(fresh())
        def pixels(figure):
            figure.savefig(image := io.BytesIO(), format='raw', dpi=30)
            return hashlib.sha1(image.getvalue()).hexdigest()
        """,
        "pixels(fig), pixels(plt), plt.get_fignums(), plt.gcf().number, plt.rcParams['font.size']",
        "assert axes[0].figure is fig is plt.figure(4)",
    ),
    "chunked reader": Pattern(
        """
        import pandas as pd
        open('big.csv', 'w').write('n\\n1\\n2\\n'); chunks = pd.read_csv('big.csv', chunksize=1); head = next(chunks)
        """,
        "head",
        "assert next(chunks).n.tolist() == [2]",
        unsaved=("chunks",),
    ),
}
