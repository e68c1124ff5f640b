// The body of the verifier; plain.py says what it means. One thread takes each sequence.
// An input of fewer than 8 elements is in the constant address space, so those that can be are only ever indexed.

const int GREEDY = 0;
const int TOPP = 2;
const int ACCEPT_ALL = 4;

int sequence = int(thread_position_in_grid.x);
if (sequence >= claims_shape[0]) return;

const device int* claim = claims + sequence * claims_shape[1];
int first_draft = claim[0];
int first_row = claim[1];
int draft_length = claim[2];
int strategy = claim[3] % ACCEPT_ALL;
bool accept_all = claim[3] >= ACCEPT_ALL;
int window = claim[4];
int budget = claim[5];
bool paused = claim[6] != 0;

device int* verdict = table + sequence * (longest + 4);
int count = 0;
int accepted = 0;
bool ended = budget == 0;
while (!paused && !ended && count == accepted) {
  int row = first_row + count;
  int own = strategy == GREEDY ? int(best[row]) : int(tokens[row]);
  int draft = count < draft_length ? int(drafts[first_draft + count]) : -1;

  bool passes = draft == own;
  if (strategy == TOPP) {
    bool confirmed = draft == second[row] && count + window < draft_length;
    for (int ahead = 1; confirmed && ahead <= window; ahead++) {
      confirmed = drafts[first_draft + count + ahead] == best[row + ahead];
    }
    passes = probed[row] != 0 || confirmed;
  }
  passes = (passes || accept_all) && draft >= 0 && own >= 0;

  int token = passes ? draft : own;
  verdict[3 + count++] = token;
  if (passes) accepted++;
  ended = token < 0 || count == budget;
  for (int i = 7; i < claims_shape[1]; i++) ended = ended || token == claim[i];
}

verdict[0] = count;
verdict[1] = accepted;
verdict[2] = ended ? 1 : 0;
for (int i = count; i <= longest; i++) verdict[3 + i] = 0;
