# cython: language_level=3, auto_pickle=False
# distutils: language = c++
"""The per-token text path: tokens to whole UTF-8, cut at the first stop string."""

cimport cython
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libcpp.string cimport npos, string
from libcpp.vector cimport vector

cdef object UNKNOWN = object()


cdef struct Unseen:
    # A special token that a stop string was matched against, though it adds nothing to the text.
    Py_ssize_t position  # In the whole text.
    Py_ssize_t length


cdef struct Stop:
    # A Knuth-Morris-Pratt matcher, so that a byte's cost does not depend on the text before it.
    string text
    vector[Py_ssize_t] border  # By prefix length: the longest shorter prefix that also ends it.
    Py_ssize_t matched  # How many bytes of `text` the output ends with.
    Py_ssize_t matched_before_run
    vector[Unseen] unseen


cdef inline Py_ssize_t advance(Stop* stop, Py_ssize_t matched, char byte) noexcept:
    while matched and stop.text[matched] != byte:
        matched = stop.border[matched]
    return matched + (stop.text[matched] == byte)


cdef inline Py_ssize_t match_from(Stop* stop, Py_ssize_t matched, Py_ssize_t end) noexcept:
    """Where in the whole text a match of so many bytes starts, if it reaches to `end`."""
    cdef size_t i = stop.unseen.size()
    while i and matched > end - stop.unseen[i - 1].position:
        i -= 1
        matched = max(matched - (end - stop.unseen[i].position) - stop.unseen[i].length, 0)
        end = stop.unseen[i].position
    return end - matched


cdef Stop make_stop(bytes text):
    cdef Stop stop
    cdef size_t i
    stop.text = text
    stop.matched = stop.matched_before_run = 0
    stop.border.assign(stop.text.size() + 1, 0)
    for i in range(1, stop.text.size()):
        stop.border[i + 1] = advance(&stop, stop.border[i], stop.text[i])
    return stop


cdef inline size_t character_size(unsigned char lead) noexcept:
    """The length of the UTF-8 character that starts with `lead`, or 0 if none does."""
    if lead < 0x80:
        return 1
    if lead < 0xC2 or lead > 0xF4:
        return 0
    return 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4


cdef inline bint continues(const string& partial, unsigned char byte) noexcept:
    """Whether `byte` can come next, with no overlong form, surrogate or excess code point."""
    cdef unsigned char lead = <unsigned char>partial[0] if partial.size() == 1 else 0
    cdef unsigned char low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    cdef unsigned char high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    return low <= byte <= high


@cython.final
cdef class TextStream:
    """Decodes one sequence as its tokens arrive. Made by `Tokenizer.stream`.

    Three things are held back: an unfinished character, the start of what may be a stop string,
    and a run of SentencePiece fallback bytes. The last waits because one bad byte makes the
    tokenizer replace the whole run. Stop strings are still matched inside it without delay.

    A special token without text is there only for the stop strings that spell it out in full.
    """

    cdef readonly bint stopped
    cdef object spelling
    cdef dict table
    cdef vector[Stop] stops
    cdef object spelt  # The text of the special tokens that some stop string spells, by id.
    cdef bint started  # A token with a piece has been seen.
    cdef char strip_byte
    cdef Py_ssize_t strip_left
    cdef string held  # Valid UTF-8 that has not been returned yet.
    cdef Py_ssize_t taken  # How many bytes came before those.
    cdef Py_ssize_t match_start  # Where in `held` this token's earliest match starts, or -1.
    cdef string partial  # An unfinished character.
    cdef bint partial_is_context
    cdef bint in_run, run_is_broken
    cdef Py_ssize_t run_start  # Where in `held` the run starts.
    cdef Py_ssize_t run_length  # Its bytes, without those of the context.

    def __init__(self, spelling, context_ids, stop, spelt=None):
        self.spelling = spelling
        self.table = spelling.table
        self.strip_byte = spelling.strip_byte
        self.strip_left = spelling.strip_count
        self.resume(context_ids)
        for text in stop:
            self.stops.push_back(make_stop(text))
        self.spelt = spelt

    def push(self, token_id, bint may_stop=True):
        """Add a token, and return the text that is now safe to show.

        Without `may_stop`, a stop string that ends in this token is ordinary text.
        """
        if self.stopped:
            return ""
        self.match_start = -1
        self.add_token(token_id)
        return self.settle(may_stop)

    def push_unseen(self, token_id, bint may_stop=True):
        """Like `push`, for a token that never has text, such as EOS."""
        if self.stopped:
            return ""
        self.match_start = -1
        self.add_unseen(token_id)
        return self.settle(may_stop)

    def flush(self):
        """End the text, and return what was held back."""
        if self.stopped:
            return ""
        self.match_start = -1
        self.end_run()
        self.abandon_partial()
        if self.match_start >= 0:
            return self.stop_at_match()
        cdef size_t i
        for i in range(self.stops.size()):
            self.stops[i].matched = 0
        return self.take(self.size())

    cdef str settle(self, bint may_stop):
        if may_stop and self.match_start >= 0:
            return self.stop_at_match()
        cdef bint run_waits = self.in_run and not self.run_is_broken
        cdef Py_ssize_t end = self.taken + (self.run_start if run_waits else self.size())
        cdef Py_ssize_t decided = end
        cdef Stop* stop
        cdef size_t i
        for i in range(self.stops.size()):
            stop = &self.stops[i]
            decided = min(
                decided,
                match_from(stop, stop.matched_before_run if run_waits else stop.matched, end),
            )
        return self.take(decided - self.taken)

    cdef int resume(self, context_ids) except -1:
        """Replay just enough of the context to be in the state that all of it would leave."""
        cdef Py_ssize_t start = len(context_ids)
        cdef Py_ssize_t needed = self.strip_left + 4
        while start:
            start -= 1
            piece = self.lookup(context_ids[start])
            if type(piece) is bytes:
                needed -= len(<bytes>piece)
                if needed <= 0:
                    break
        for index in range(start, len(context_ids)):
            self.add_token(context_ids[index])
        self.held.clear()
        self.run_start = self.run_length = 0
        self.partial_is_context = not self.partial.empty()
        return 0

    cdef object lookup(self, token_id):
        piece = self.table.get(token_id, UNKNOWN)
        if piece is UNKNOWN:
            piece = self.table[token_id] = self.spelling.piece(int(token_id), False)
        return piece

    cdef int add_token(self, token_id) except -1:
        cdef unsigned char byte
        piece = self.lookup(token_id) if self.started else self.spelling.piece(int(token_id), True)
        if piece is None:
            return self.add_unseen(token_id)
        self.started = True
        if type(piece) is not bytes:
            return self.add_fallback_byte(piece)
        self.end_run()
        for byte in <bytes>piece:
            if not self.partial.empty() and not continues(self.partial, byte):
                self.abandon_partial()
            if not self.add_byte(byte):
                self.write_replacement()
        return 0

    cdef int add_unseen(self, token_id) except -1:
        if not self.spelt or token_id not in self.spelt:
            return 0
        cdef string text = self.spelt[token_id]
        cdef Stop* stop
        cdef size_t i, j
        self.end_run()
        self.abandon_partial()
        for i in range(self.stops.size()):
            stop = &self.stops[i]
            if stop.text.find(text) != npos:
                stop.unseen.push_back(Unseen(self.taken + self.size(), 0))
                for j in range(text.size()):
                    stop.unseen[stop.unseen.size() - 1].length = j + 1
                    self.feed(stop, text[j])
        return 0

    cdef bint add_byte(self, unsigned char byte) except -1:
        """Extend the current character, and write it once whole. False if `byte` does not fit."""
        cdef size_t i
        if not (character_size(byte) if self.partial.empty() else continues(self.partial, byte)):
            return False
        self.partial.push_back(<char>byte)
        if self.partial.size() == character_size(<unsigned char>self.partial[0]):
            for i in range(self.partial.size()):
                self.write(self.partial[i])
            self.partial.clear()
            self.partial_is_context = False
        return True

    cdef int abandon_partial(self) except -1:
        # The context's own text already ends with the replacement for what it left unfinished.
        if not self.partial.empty() and not self.partial_is_context:
            self.write_replacement()
        self.partial.clear()
        self.partial_is_context = False
        return 0

    cdef int add_fallback_byte(self, unsigned char byte) except -1:
        cdef size_t i
        if not self.in_run:
            self.in_run, self.run_is_broken = True, False
            self.run_start, self.run_length = self.size(), 0
            for i in range(self.stops.size()):
                self.stops[i].matched_before_run = self.stops[i].matched
        self.run_length += 1
        if self.run_is_broken:
            self.write_replacement()
        elif not self.add_byte(byte):
            self.break_run()
        return 0

    cdef int end_run(self) except -1:
        if self.in_run and not self.partial.empty():
            self.break_run()
        self.in_run = False
        return 0

    cdef int break_run(self) except -1:
        """Take back what the run wrote, and write a replacement for each of its bytes."""
        cdef size_t i
        self.run_is_broken = True
        self.partial.clear()
        self.partial_is_context = False
        self.held.resize(self.run_start)
        for i in range(self.stops.size()):
            self.stops[i].matched = self.stops[i].matched_before_run
        for _ in range(self.run_length):
            self.write_replacement()
        return 0

    cdef int write_replacement(self) except -1:
        self.write(<char>0xEF)
        self.write(<char>0xBF)
        return self.write(<char>0xBD)

    cdef int write(self, char byte) except -1:
        cdef size_t i
        if self.strip_left and byte == self.strip_byte:
            self.strip_left -= 1
            return 0
        self.strip_left = 0
        self.held.push_back(byte)
        for i in range(self.stops.size()):
            self.feed(&self.stops[i], byte)
        return 0

    cdef inline void feed(self, Stop* stop, char byte) noexcept:
        cdef Py_ssize_t start
        stop.matched = advance(stop, stop.matched, byte)
        if stop.matched == <Py_ssize_t>stop.text.size():
            start = match_from(stop, stop.matched, self.taken + self.size()) - self.taken
            if self.match_start < 0 or start < self.match_start:
                self.match_start = start
            stop.matched = stop.border[stop.matched]

    cdef inline Py_ssize_t size(self) noexcept:
        return <Py_ssize_t>self.held.size()

    cdef str stop_at_match(self):
        self.stopped = True
        return self.take(self.match_start)

    cdef str take(self, Py_ssize_t count):
        text = PyUnicode_DecodeUTF8(self.held.data(), count, NULL)
        self.held.erase(0, count)
        self.taken += count
        self.run_start -= count
        return text
