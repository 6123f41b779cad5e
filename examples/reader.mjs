// A reader of PyTorch's .pt files for node 18 and later, written from spec/ alone.
//
//     node examples/reader.mjs model.pt
//
// It prints {"version": 1, "value": NODE}, as spec/cases.md defines it, or {"refused": "why"}.
// It claims the dense, views and dtypes tiers. Elsewhere it reads what it can and refuses the rest:
//
//     ptfmt conformance --reader 'node examples/reader.mjs {}' \
//         --claim dense --claim views --claim dtypes
//
// None, bool, int, float and str are null, boolean, BigInt, number and string here. Every other
// value is an object with a `type`.

import { createHash } from "node:crypto";
import { fstatSync, openSync, readSync } from "node:fs";
import { inflateRawSync } from "node:zlib";

// A small file can ask for any amount of work (spec/pickle.md, "Limits").
const MAX_BYTES = 2 ** 30; // of one record or one tensor
const MAX_DEPTH = 200;
const MAX_NODES = 1_000_000;

/** The file is invalid, or needs a feature that is not here. Any other exception is a bug. */
class Refusal extends Error {}

function check(condition, why) {
  if (!condition) throw new Refusal(why);
}

/** Reads fields from a buffer in order, and refuses to pass its end. */
class Cursor {
  constructor(bytes, name) {
    this.bytes = bytes;
    this.name = name;
    this.position = 0;
  }

  get remaining() {
    return this.bytes.length - this.position;
  }

  take(length) {
    check(length <= this.remaining, `${this.name} is cut short`);
    this.position += length;
    return this.bytes.subarray(this.position - length, this.position);
  }

  line() {
    const end = this.bytes.indexOf("\n", this.position);
    check(end >= 0, `${this.name} is cut short`);
    return this.take(end + 1 - this.position).subarray(0, -1);
  }

  u8() {
    return this.take(1).readUInt8();
  }

  u16() {
    return this.take(2).readUInt16LE();
  }

  u32() {
    return this.take(4).readUInt32LE();
  }

  // This rounds above 2 ** 53, but such a length or offset is past the end of any file.
  u64() {
    return Number(this.take(8).readBigUInt64LE());
  }
}

// The zip container (spec/container.md)

const LOCAL_HEADER = 0x04034b50;
const CENTRAL_ENTRY = 0x02014b50;
const ZIP64_END_RECORD = 0x06064b50;
const ZIP64_LOCATOR = 0x07064b50;
const END_RECORD = Buffer.from("PK\x05\x06");
const ZIP64_FIELD = 1;
const STORED = 0;
const DEFLATED = 8;

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? (crc >>> 1) ^ 0xedb88320 : crc >>> 1;
  return crc;
});

function crc32(bytes) {
  let crc = 0xffffffff;
  for (let i = 0; i < bytes.length; i++) crc = CRC_TABLE[(crc ^ bytes[i]) & 0xff] ^ (crc >>> 8);
  return ~crc >>> 0;
}

function foldCase(name) {
  return name.replace(/[A-Z]/g, (letter) => letter.toLowerCase());
}

/** A size or offset of 0xFFFFFFFF stands for the next number in the entry's zip64 field. */
function applyZip64Field(entry, extra) {
  const fields = new Cursor(extra, `the extra data of ${entry.name}`);
  while (fields.remaining >= 4) {
    const id = fields.u16();
    const field = new Cursor(fields.take(fields.u16()), `the zip64 field of ${entry.name}`);
    if (id !== ZIP64_FIELD) continue;
    for (const key of ["size", "compressedSize", "offset"]) {
      if (entry[key] === 0xffffffff) entry[key] = field.u64();
    }
  }
}

function readCentralEntry(directory) {
  check(directory.u32() === CENTRAL_ENTRY, "a central entry has the wrong signature");
  const header = directory.take(42);
  const entry = {
    encrypted: (header.readUInt16LE(4) & 1) !== 0,
    method: header.readUInt16LE(6),
    crc: header.readUInt32LE(12),
    compressedSize: header.readUInt32LE(16),
    size: header.readUInt32LE(20),
    offset: header.readUInt32LE(38),
    name: directory.take(header.readUInt16LE(24)).toString(),
  };
  const extra = directory.take(header.readUInt16LE(26));
  directory.take(header.readUInt16LE(28)); // the comment
  applyZip64Field(entry, extra);
  check(!entry.encrypted, `${entry.name} is encrypted`);
  check([STORED, DEFLATED].includes(entry.method), `${entry.name} has an unknown compression`);
  return entry;
}

function inflate(bytes, entry) {
  try {
    return inflateRawSync(bytes, { maxOutputLength: entry.size + 1 });
  } catch (error) {
    if (!/^Z_|^ERR_BUFFER_TOO_LARGE$/.test(error.code)) throw error;
    throw new Refusal(`${entry.name} does not inflate to its declared size`);
  }
}

class Archive {
  constructor(path) {
    this.file = openSync(path, "r");
    this.size = fstatSync(this.file).size;
    const isZip = this.size >= 4 && this.read(0, 4, "the file").readUInt32LE() === LOCAL_HEADER;
    check(isZip, "the file is not a zip archive");

    const { count, size, offset } = this.findDirectory();
    const directory = this.cursor(offset, size, "the central directory");
    const entries = [];
    while (entries.length < count) entries.push(readCentralEntry(directory));
    check(count > 0 && directory.remaining === 0, "the count of entries is wrong");

    const prefix = entries[0].name.split("/")[0] + "/";
    this.records = new Map();
    for (const entry of entries) {
      check(entry.name.startsWith(prefix), `${entry.name} is outside the folder ${prefix}`);
      const name = foldCase(entry.name.slice(prefix.length));
      check(!this.records.has(name), `two records are named ${name}`);
      this.records.set(name, entry);
    }

    entries.sort((a, b) => a.offset - b.offset);
    check(entries[0].offset === 0, "there are bytes before the first record");
    let end = 0;
    for (const entry of entries) {
      check(entry.offset >= end, `${entry.name} overlaps another record`);
      entry.start = this.findPayload(entry);
      end = entry.start + entry.compressedSize;
    }
    check(end <= offset, "the last record passes the start of the central directory");
  }

  read(offset, length, name) {
    check(offset >= 0 && offset + length <= this.size, `${name} is outside the file`);
    check(length <= MAX_BYTES, `${name} is too large for this reader`);
    const bytes = Buffer.alloc(length);
    check(readSync(this.file, bytes, 0, length, offset) === length, `${name} is cut short`);
    return bytes;
  }

  cursor(offset, length, name) {
    return new Cursor(this.read(offset, length, name), name);
  }

  findDirectory() {
    // The end record has 22 bytes, and up to 65,535 more may follow it.
    const tailStart = Math.max(0, this.size - 22 - 65535);
    const tail = this.read(tailStart, this.size - tailStart, "the end record");
    const found = tail.lastIndexOf(END_RECORD, -22);
    check(found >= 0, "the archive has no end record");

    const locator = this.cursor(tailStart + found - 20, 20, "the zip64 locator");
    if (locator.u32() === ZIP64_LOCATOR) {
      locator.take(4); // the disk's number
      const end = this.cursor(locator.u64(), 56, "the zip64 end record");
      check(end.u32() === ZIP64_END_RECORD, "the zip64 end record has the wrong signature");
      end.take(28); // its size, versions, and fields for archives on several disks
      return { count: end.u64(), size: end.u64(), offset: end.u64() };
    }
    const end = this.cursor(tailStart + found + 10, 10, "the end record");
    return { count: end.u16(), size: end.u32(), offset: end.u32() };
  }

  /** The local header's extra fields differ from the central entry's, so it has to be read. */
  findPayload(entry) {
    const where = `the local header of ${entry.name}`;
    const header = this.read(entry.offset, 30, where);
    check(header.readUInt32LE(0) === LOCAL_HEADER, `${where} has the wrong signature`);
    const name = this.read(entry.offset + 30, header.readUInt16LE(26), where);
    check(name.toString() === entry.name, `${where} has another name`);
    return entry.offset + 30 + name.length + header.readUInt16LE(28);
  }

  has(name) {
    return this.records.has(foldCase(name));
  }

  record(name) {
    check(this.has(name), `the record ${name} is missing`);
    const entry = this.records.get(foldCase(name));
    check(entry.size <= MAX_BYTES, `${name} is too large for this reader`);
    let bytes = this.read(entry.start, entry.compressedSize, name);
    if (entry.method === DEFLATED) bytes = inflate(bytes, entry);
    check(bytes.length === entry.size, `${name} is not of its declared size`);
    check(entry.crc === 0 || entry.crc === crc32(bytes), `${name} has the wrong CRC`);
    return bytes;
  }
}

// Dtypes (spec/tensors.md)

// A row has the name, the bytes of an element, its kind, and the storage class if there is one.
// The spec does not say what `neg` does to a "small float" or to "bits", so that is refused.
const DTYPES = [
  ["float64", 8, "float", "DoubleStorage"],
  ["float32", 4, "float", "FloatStorage"],
  ["float16", 2, "float", "HalfStorage"],
  ["bfloat16", 2, "float", "BFloat16Storage"],
  ["int64", 8, "integer", "LongStorage"],
  ["int32", 4, "integer", "IntStorage"],
  ["int16", 2, "integer", "ShortStorage"],
  ["int8", 1, "integer", "CharStorage"],
  ["uint8", 1, "integer", "ByteStorage"],
  ["bool", 1, "bits", "BoolStorage"],
  ["complex128", 16, "complex", "ComplexDoubleStorage"],
  ["complex64", 8, "complex", "ComplexFloatStorage"],
  ["complex32", 4, "complex"],
  ["bcomplex32", 4, "complex"],
  ["uint16", 2, "integer"],
  ["uint32", 4, "integer"],
  ["uint64", 8, "integer"],
  ["float8_e4m3fn", 1, "small float"],
  ["float8_e4m3fnuz", 1, "small float"],
  ["float8_e5m2", 1, "small float"],
  ["float8_e5m2fnuz", 1, "small float"],
  ["float8_e5m3fnu", 1, "small float"],
  ["float8_e8m0fnu", 1, "small float"],
  ["float4_e2m1fn_x2", 1, "small float"],
  ["bits8", 1, "bits"],
  ["bits16", 2, "bits"],
  ["bits1x8", 1, "bits"],
  ["bits2x4", 1, "bits"],
  ["bits4x2", 1, "bits"],
].map(([name, size, kind, storageClass]) => ({ type: "dtype", name, size, kind, storageClass }));

const UINT8 = DTYPES.find((dtype) => dtype.name === "uint8");

/** The bytes of one number: of an element, or of half a complex one. */
function numberWidth(dtype) {
  return dtype.kind === "complex" ? dtype.size / 2 : dtype.size;
}

// Globals (spec/pickle.md) and the calls that rebuild tensors (spec/tensors.md)

function typeOf(value) {
  if (value === null) return "none";
  const names = { boolean: "bool", bigint: "int", number: "float", string: "str" };
  return names[typeof value] ?? value.type;
}

/** Returns the value, if it has one of these types. */
function expect(value, ...types) {
  check(types.includes(typeOf(value)), `expected ${types.join(" or ")}, got ${typeOf(value)}`);
  return value;
}

function nonNegative(value) {
  check(expect(value, "int") >= 0n, "a size, stride, offset or count is negative");
  check(value < 2n ** 63n, "a size, stride, offset or count does not fit in 64 bits");
  return value;
}

function newDict(className) {
  return { type: "dict", className, items: new Map() };
}

function checkGradient(dtype, requiresGrad, hooks) {
  const allowed = ["float", "small float", "complex"].includes(dtype.kind);
  expect(requiresGrad, "bool");
  check(allowed || !requiresGrad, `a tensor of ${dtype.name} cannot require a gradient`);
  expect(hooks, "dict", "none");
}

function readFlags(flags, dtype) {
  for (const [name, value] of expect(flags, "dict").items) {
    check(name === "conj" || name === "neg", `unknown tensor flag ${name}`);
    check(value === true, `the flag ${name} is present but not True`);
  }
  const conj = flags.items.has("conj");
  const neg = flags.items.has("neg");
  check(!conj || dtype.kind === "complex", `conj is set on ${dtype.name}`);
  const negatable = ["float", "complex", "integer"].includes(dtype.kind);
  check(!neg || negatable, `this reader does not negate ${dtype.name}`);
  return { conj, neg };
}

/** Checks a view against its storage. The arithmetic is in BigInt, so it cannot wrap or round. */
function newTensor(storage, dtype, offset, size, stride, flags = newDict("dict")) {
  const shape = expect(size, "tuple", "list").items.map(nonNegative);
  const strides = expect(stride, "tuple", "list").items.map(nonNegative);
  check(shape.length === strides.length, "a tensor has different numbers of sizes and strides");
  let count = 1n;
  let last = nonNegative(offset);
  for (const [axis, length] of shape.entries()) {
    check(length <= Number.MAX_SAFE_INTEGER, "a dimension is too large for this reader");
    count *= length;
    last += (length - 1n) * strides[axis];
  }
  const elementSize = BigInt(dtype.size);
  const inside = count === 0n || (last + 1n) * elementSize <= storage.bytes.length;
  check(inside, "a view passes the end of its storage");
  check(count * elementSize <= MAX_BYTES, "a tensor is too large for this reader");
  return {
    type: "tensor",
    storage,
    dtype,
    count: Number(count),
    offset: Number(offset),
    shape: shape.map(Number),
    strides: strides.map(Number),
    ...readFlags(flags, dtype),
  };
}

function rebuildTensor(storage, offset, size, stride) {
  return rebuildTensorV2(storage, offset, size, stride, false, null);
}

function rebuildTensorV2(storage, offset, size, stride, requiresGrad, hooks, flags) {
  const { dtype } = expect(storage, "storage");
  checkGradient(dtype, requiresGrad, hooks);
  return newTensor(storage, dtype, offset, size, stride, flags);
}

function rebuildTensorV3(storage, offset, size, stride, requiresGrad, hooks, dtype, flags) {
  check(expect(storage, "storage").dtype === UINT8, "_rebuild_tensor_v3 needs an untyped storage");
  checkGradient(expect(dtype, "dtype"), requiresGrad, hooks);
  return newTensor(storage, dtype, offset, size, stride, flags);
}

function rebuildDeviceTensor(tensor, dtype, device, requiresGrad) {
  expect(tensor, "tensor");
  expect(device, "str");
  check(expect(dtype, "dtype") === tensor.dtype, "this reader does not convert between dtypes");
  checkGradient(dtype, requiresGrad, null);
  return tensor;
}

function rebuildParameter(tensor, requiresGrad, hooks) {
  checkGradient(expect(tensor, "tensor").dtype, requiresGrad, hooks);
  return tensor;
}

// A row has the name, the numbers of arguments that it may be given, and what stands for it here.
const FUNCTIONS = [
  ["collections.OrderedDict", [0], () => newDict("OrderedDict")],
  ["torch._utils._rebuild_tensor", [4], rebuildTensor],
  ["torch._utils._rebuild_tensor_v2", [6, 7], rebuildTensorV2],
  ["torch._utils._rebuild_tensor_v3", [7, 8], rebuildTensorV3],
  ["torch._utils._rebuild_device_tensor_from_cpu_tensor", [4], rebuildDeviceTensor],
  ["torch._utils._rebuild_parameter", [3], rebuildParameter],
];

// A name from the file is only ever looked up in this table.
const GLOBALS = new Map();
for (const [name, argumentCounts, call] of FUNCTIONS) {
  GLOBALS.set(name, { type: "function", name, argumentCounts, call });
}
for (const dtype of DTYPES) {
  GLOBALS.set(`torch.${dtype.name}`, dtype);
  if (dtype.storageClass) {
    GLOBALS.set(`torch.${dtype.storageClass}`, { type: "storage class", dtype });
  }
}
GLOBALS.set("torch.storage.UntypedStorage", { type: "storage class", dtype: UINT8 });

// The pickle (spec/pickle.md)

const UTF8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

function decodeText(bytes) {
  try {
    return UTF8.decode(bytes);
  } catch (error) {
    if (error.code !== "ERR_ENCODING_INVALID_ENCODED_DATA") throw error;
    throw new Refusal("a string is not UTF-8, or holds a surrogate");
  }
}

function decodeInteger(bytes) {
  const unsigned = bytes.reduceRight((value, byte) => (value << 8n) | BigInt(byte), 0n);
  return BigInt.asIntN(8 * bytes.length, unsigned);
}

class Unpickler {
  constructor(archive) {
    this.archive = archive;
    this.input = new Cursor(archive.record("data.pkl"), "the pickle");
    this.byteorder = archive.has("byteorder") ? archive.record("byteorder").toString() : "little";
    check(["little", "big"].includes(this.byteorder), "the byte order is neither little nor big");
    this.stack = []; // the items above the latest MARK
    this.outerStacks = [];
    this.memo = new Map();
    this.storages = new Map();
  }

  load() {
    for (;;) {
      const opcode = this.input.u8();
      if (opcode === 0x2e) return this.pop(); // STOP
      this.step(opcode);
    }
  }

  step(opcode) {
    const input = this.input;
    switch (opcode) {
      case 0x80: return input.u8(); // PROTO
      case 0x28: return this.mark(); // MARK
      case 0x4e: return this.push(null); // NONE
      case 0x88: return this.push(true); // NEWTRUE
      case 0x89: return this.push(false); // NEWFALSE
      case 0x4b: return this.push(BigInt(input.u8())); // BININT1
      case 0x4d: return this.push(BigInt(input.u16())); // BININT2
      case 0x4a: return this.push(decodeInteger(input.take(4))); // BININT
      case 0x8a: return this.push(decodeInteger(input.take(input.u8()))); // LONG1
      case 0x47: return this.push(input.take(8).readDoubleBE()); // BINFLOAT
      case 0x58: return this.push(decodeText(input.take(input.u32()))); // BINUNICODE
      case 0x55: return this.push(decodeText(input.take(input.u8()))); // SHORT_BINSTRING
      case 0x29: return this.pushTuple([]); // EMPTY_TUPLE
      case 0x85: return this.pushTuple(this.popItems(1)); // TUPLE1
      case 0x86: return this.pushTuple(this.popItems(2)); // TUPLE2
      case 0x87: return this.pushTuple(this.popItems(3)); // TUPLE3
      case 0x74: return this.pushTuple(this.popMarked()); // TUPLE
      case 0x5d: return this.push({ type: "list", items: [] }); // EMPTY_LIST
      case 0x61: return this.append(this.popItems(1)); // APPEND
      case 0x65: return this.append(this.popMarked()); // APPENDS
      case 0x7d: return this.push(newDict("dict")); // EMPTY_DICT
      case 0x73: return this.setItems(this.popItems(2)); // SETITEM
      case 0x75: return this.setItems(this.popMarked()); // SETITEMS
      case 0x8f: return this.push({ type: "set", items: [] }); // EMPTY_SET
      case 0x71: return this.memo.set(input.u8(), this.top()); // BINPUT
      case 0x72: return this.memo.set(input.u32(), this.top()); // LONG_BINPUT
      case 0x68: return this.pushMemo(input.u8()); // BINGET
      case 0x6a: return this.pushMemo(input.u32()); // LONG_BINGET
      case 0x63: return this.pushGlobal(input.line(), input.line()); // GLOBAL
      case 0x52: return this.reduce(...this.popItems(2)); // REDUCE
      case 0x62: return this.build(this.pop()); // BUILD
      case 0x51: return this.pushStorage(this.pop()); // BINPERSID
      case 0x81: throw new Refusal("this reader does not make instances of classes"); // NEWOBJ
      default: throw new Refusal(`unsupported opcode 0x${opcode.toString(16)}`);
    }
  }

  push(value) {
    this.stack.push(value);
  }

  top() {
    check(this.stack.length > 0, "too few items on the stack");
    return this.stack.at(-1);
  }

  pop() {
    return this.popItems(1)[0];
  }

  popItems(count) {
    check(this.stack.length >= count, "too few items on the stack");
    return this.stack.splice(-count);
  }

  mark() {
    this.outerStacks.push(this.stack);
    this.stack = [];
  }

  popMarked() {
    check(this.outerStacks.length > 0, "a MARK is missing");
    const items = this.stack;
    this.stack = this.outerStacks.pop();
    return items;
  }

  pushTuple(items) {
    this.push({ type: "tuple", items });
  }

  pushMemo(index) {
    check(this.memo.has(index), `memo index ${index} is not set`);
    this.push(this.memo.get(index));
  }

  pushGlobal(module, name) {
    const fullName = `${decodeText(module)}.${decodeText(name)}`;
    check(GLOBALS.has(fullName), `unsupported global ${fullName}`);
    this.push(GLOBALS.get(fullName));
  }

  append(items) {
    const list = expect(this.top(), "list");
    for (const item of items) list.items.push(item);
  }

  setItems(items) {
    const dict = expect(this.top(), "dict");
    check(items.length % 2 === 0, "a key has no value");
    for (let i = 0; i < items.length; i += 2) {
      // A Map agrees with Python on which of these are equal, but not on tuples, or on 1 and 1.0.
      const key = expect(items[i], "str", "int", "none");
      dict.items.set(key, items[i + 1]);
    }
  }

  reduce(callee, args) {
    const { name, argumentCounts, call } = expect(callee, "function");
    const { items } = expect(args, "tuple");
    check(argumentCounts.includes(items.length), `${name} is given ${items.length} arguments`);
    this.push(call(...items));
  }

  /** A state dict has the attribute `_metadata`. Nothing else that is made here takes a state. */
  build(state) {
    const dict = expect(this.top(), "dict");
    check(dict.className === "OrderedDict" && !dict.attrs, "BUILD on a dict that takes no state");
    dict.attrs = expect(state, "dict");
  }

  pushStorage(id) {
    const { items } = expect(id, "tuple");
    const [tag, storageClass, key, location, count] = items;
    check(items.length === 5 && tag === "storage", "a persistent id is not that of a storage");
    check(expect(location, "str") !== "meta", "this reader does not read meta storages");
    const { dtype } = expect(storageClass, "storage class");
    if (!this.storages.has(expect(key, "str"))) {
      this.storages.set(key, { dtype, bytes: this.archive.record(`data/${key}`) });
    }
    const { dtype: firstDtype, bytes } = this.storages.get(key);
    const size = nonNegative(count) * BigInt(dtype.size);
    check(size === BigInt(bytes.length), `storage ${key} has ${bytes.length} bytes, not ${size}`);
    check(size === 0n || dtype === firstDtype, `storage ${key} has two dtypes`);
    this.push({ type: "storage", dtype, bytes, byteorder: this.byteorder });
  }
}

// A tensor's values (spec/tensors.md, "Dense tensors")

/** Copies a view's elements out of its storage, in C order. */
function gather({ storage, dtype, count, offset, shape, strides }) {
  const bytes = Buffer.alloc(count * dtype.size);
  for (let i = 0; i < count; i++) {
    let element = offset;
    let rest = i;
    for (let axis = shape.length - 1; axis >= 0; axis--) {
      element += (rest % shape[axis]) * strides[axis];
      rest = Math.floor(rest / shape[axis]);
    }
    storage.bytes.copy(bytes, i * dtype.size, element * dtype.size, (element + 1) * dtype.size);
  }
  return bytes;
}

function swapBytes(bytes, width) {
  for (let i = 0; i < bytes.length; i += width) bytes.subarray(i, i + width).reverse();
}

/** Flips the sign of the float that ends each run of `step` bytes. */
function flipSigns(bytes, step) {
  for (let i = step - 1; i < bytes.length; i += step) bytes[i] ^= 0x80;
}

function negate(bytes, dtype) {
  if (dtype.kind !== "integer") return flipSigns(bytes, numberWidth(dtype));
  // In two's complement, -x is ~x + 1.
  for (let start = 0; start < bytes.length; start += dtype.size) {
    let carry = 1;
    for (let i = start; i < start + dtype.size; i++) {
      const sum = (bytes[i] ^ 0xff) + carry;
      bytes[i] = sum & 0xff;
      carry = sum >> 8;
    }
  }
}

function tensorBytes(tensor) {
  const bytes = gather(tensor);
  if (tensor.storage.byteorder === "big") swapBytes(bytes, numberWidth(tensor.dtype));
  if (tensor.conj) flipSigns(bytes, tensor.dtype.size);
  if (tensor.neg) negate(bytes, tensor.dtype);
  return bytes;
}

function storageBytes(storage) {
  const bytes = Buffer.from(storage.bytes);
  if (storage.byteorder === "big") swapBytes(bytes, numberWidth(storage.dtype));
  return bytes;
}

// The JSON (spec/cases.md, "Nodes")

function bytesField(bytes) {
  if (bytes.length <= 1024) return { data: bytes.toString("hex") };
  return { sha256: createHash("sha256").update(bytes).digest("hex") };
}

function floatText(value) {
  if (Number.isNaN(value)) return "nan";
  if (Object.is(value, -0)) return "-0.0";
  return String(value).replace("Infinity", "inf");
}

function describe(root) {
  let nodeCount = 0;

  function node(value, depth) {
    nodeCount += 1;
    check(nodeCount <= MAX_NODES, "the structure is too large for this reader");
    check(depth <= MAX_DEPTH, "the structure is too deep, or holds itself");
    const child = (item) => node(item, depth + 1);
    const type = typeOf(value);
    switch (type) {
      case "none":
        return { type };
      case "bool":
      case "str":
        return { type, value };
      case "int":
        return { type, value: String(value) };
      case "float":
        return { type, value: floatText(value) };
      case "dtype":
        return { type, value: value.name };
      case "list":
      case "tuple":
      case "set":
        return { type, items: value.items.map(child) };
      case "dict": {
        const details = { class: value.className };
        if (value.attrs) details.attrs = child(value.attrs);
        return { type, items: [...value.items].map((pair) => pair.map(child)), details };
      }
      case "storage":
        return { type, nbytes: value.bytes.length, ...bytesField(storageBytes(value)) };
      case "tensor": {
        const { dtype, shape } = value;
        return { type, dtype: dtype.name, shape, ...bytesField(tensorBytes(value)) };
      }
      default:
        throw new Refusal(`this reader does not describe a ${type} that is saved as a value`);
    }
  }

  return node(root, 0);
}

function read(path) {
  try {
    const archive = new Archive(path);
    check(!archive.has("constants.pkl"), "this reader does not read TorchScript");
    return { version: 1, value: describe(new Unpickler(archive).load()) };
  } catch (error) {
    // A bug has to stay a crash, or it would pass for a refusal on every invalid case.
    if (!(error instanceof Refusal)) throw error;
    return { refused: error.message };
  }
}

if (process.argv.length === 3) {
  console.log(JSON.stringify(read(process.argv[2])));
} else {
  console.error("usage: node reader.mjs FILE");
  process.exitCode = 2;
}
