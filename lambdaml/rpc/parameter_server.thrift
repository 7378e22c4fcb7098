// LambdaML's parameter server: framed transport, binary protocol.
// After a change, run `make thrift`. Field ids and method names must stay, so that old workers keep working.

namespace py generated

enum Cause {
  BAD_REQUEST = 1,
  BAD_TOKEN = 2,
  FULL = 3,
  NO_MODEL = 4,
  UNLIKE_CALLS = 5,
  BUSY = 6,  // full only because of calls in progress: try again
}

exception Refused {
  1: Cause cause,
  2: string reason,
}

// Bytes of any length, though a frame holds under 16 MB. What is sent to the server is all that `stage` has
// been given since the last call, and then `chunk`. What comes back is `chunk`, and then the replies of `fetch`.
struct Blob {
  1: binary chunk,
  2: i64 size,
}

struct Item {
  1: string key,
  2: i64 size,
  3: i64 version,
}

// The values, joined in the order of the items.
struct Values {
  1: list<Item> items,
  2: Blob blob,
}

// What a model has accepted from one worker.
struct Account {
  1: i64 sequence,
  2: i64 batches,
}

struct Model {
  1: string dtype,
  2: Blob blob,
  3: map<i64, Account> accounts,
}

// A push whose sequence is not above its worker's last one changes nothing.
struct Push {
  1: string key,
  2: i64 worker,
  3: i64 sequence,
  4: i64 batches,
  5: Blob blob,
  6: bool reply,
}

struct Status {
  1: string version,
  2: i64 keys,
  3: i64 bytes,
}

service ParameterServer {
  // A connection's first call. Returns the memory cap in bytes.
  i64 login(1: string token) throws (1: Refused refused),
  Status ping(),
  void stage(1: binary chunk) throws (1: Refused refused),
  binary fetch() throws (1: Refused refused),

  // Bytes by key. `put_if` writes if the key has that version, where 0 means that it is absent.
  // `get` waits up to that long for all the keys. `erase` also removes models and unfinished sums.
  void put(1: Values values) throws (1: Refused refused),
  bool put_if(1: string key, 2: i64 version, 3: Blob blob) throws (1: Refused refused),
  Values get(1: list<string> keys, 2: double seconds) throws (1: Refused refused),
  void erase(1: list<string> keys) throws (1: Refused refused),

  // A rank's part of a sum. Once all have come, the key holds the headers ORed together, and then the result.
  void push_part(1: string key, 2: i32 rank, 3: i32 workers, 4: binary header, 5: string op, 6: string dtype,
                 7: Blob blob) throws (1: Refused refused),
  // The ranks whose parts have come to a sum that is not finished.
  list<i32> parts(1: string key) throws (1: Refused refused),

  // Models. `register_model` returns false, and changes nothing, if there is one already.
  bool register_model(1: string key, 2: string dtype, 3: Blob blob) throws (1: Refused refused),
  bool exists(1: string key) throws (1: Refused refused),
  Model pull(1: string key) throws (1: Refused refused),
  // model -= lr * gradient
  Model push_gradient(1: Push push, 2: double lr) throws (1: Refused refused),
  // model += update
  Model push_update(1: Push push) throws (1: Refused refused),
  // move = alpha * (replica - model); model += move. The reply is the move.
  Model push_elastic(1: Push push, 2: double alpha) throws (1: Refused refused),
}
