// One pass over many tensors, as one task of MXNet's engine. It sums their gradients over a host's
// ranks, or updates them by a rule, or does both while each block is in the cache.
//
// The ranks divide the blocks. Gradients and optimizer state lie in their shared memory. Weights do
// not, so a rank tells the others what it has subtracted, and each subtracts that from its own.

#include <omp.h>

#include <map>
#include <memory>
#include <string>

#include "engine.h"
#include "loops.h"
#include "rule.h"

namespace {

std::map<std::string, Rule>& rules() {
  static std::map<std::string, Rule> by_name;
  return by_name;
}

// Mirrored in passes.py. `copy`, if there is one, gets the new weights too.
struct Piece {
  Handle gradient, weight, copy, master, states[kMostStates];
  int64_t length, weight_offset, offset, row, width;
};

// Mirrored in passes.py.
struct Members {
  Handle board;
  int64_t rank, size, crowded;
};

// What stays the same from step to step.
class Plan : public Operands {
 public:
  // A piece's memory, from its first element on.
  struct Tensor {
    char *gradient, *weight, *copy;
    float *master, *states[kMostStates];
  };

  struct Part {
    int64_t piece, start, length, place;  // `place` is among its portion's messages
  };

  Plan(const Piece* first, int count, const Handle* everyones, const Members& members)
      : team(values_of<BoardRow>(members.board), members.rank, members.size, members.crowded),
        pieces(first, first + count) {
    use(members.board);  // which also keeps a rank's passes in their order
    for (Piece& piece : pieces) {
      for (Handle* array : {&piece.gradient, &piece.weight, &piece.copy, &piece.master}) {
        *array = use(*array);
      }
      for (Handle& state : piece.states) state = use(state);
    }
    for (int index = 0; everyones && index < count * team.size; ++index) {
      const bool own = index % team.size == team.rank;
      terms.push_back(own ? nullptr : values_of<char>(hold(everyones[index])));
    }
    divide();
  }

  // Must be called from the task.
  void find_memory() {
    tensors.clear();
    for (const Piece& piece : pieces) {
      const auto at = [&](Handle array, int64_t offset) {
        return array ? values_of<char>(array) + offset * piece.width : nullptr;
      };
      const auto floats = [&](Handle array) {
        return array ? values_of<float>(array) + piece.offset : nullptr;
      };
      Tensor tensor{at(piece.gradient, piece.offset), at(piece.weight, piece.weight_offset),
                    at(piece.copy, piece.offset), floats(piece.master), {}};
      for (int n = 0; n < kMostStates; ++n) tensor.states[n] = floats(piece.states[n]);
      if (!terms.empty()) terms[tensors.size() * team.size + team.rank] = tensor.gradient;
      tensors.push_back(tensor);
    }
  }

  const Team team;
  std::vector<Piece> pieces;
  std::vector<Tensor> tensors;
  std::vector<char*> terms;       // for each piece, each rank's gradient
  std::vector<Part> blocks;       // they do not depend on the number of ranks, so norms do not
  std::vector<int64_t> portions;  // the first block of each, and the end
  int64_t rounds = 0, total = 0, runs = 0;
  double share_of_sum = 0;  // in the time of a run that also updates

 private:
  void divide() {
    // Whole cache lines, which also leaves room for a block's two norms.
    const auto room = [](int64_t length) { return (length + 15) / 16 * 16; };
    for (const Piece& piece : pieces) total += room(piece.length);
    rounds = team.size == 1 ? 1 : total / (team.size * kPortion) + 1;
    const int64_t count = rounds * team.size, each = total / count + 1;
    int64_t before = 0, place = 0;
    for (int64_t piece = 0; piece < int64_t(pieces.size()); ++piece) {
      for (int64_t start = 0; start < pieces[piece].length; start += kBlock) {
        for (; int64_t(portions.size()) <= before / each; place = 0) portions.push_back(blocks.size());
        const int64_t length = std::min(kBlock, pieces[piece].length - start);
        blocks.push_back({piece, start, length, place});
        before += room(length), place += room(length);
      }
    }
    portions.resize(count + 1, blocks.size());
  }
};

// One step's run of a plan.
class Pass {
 public:
  Pass(std::shared_ptr<Plan> plan, const Sum& sum, const Rule* rule, const Settings* settings,
       const double (*rates)[3])
      : owner_(plan), plan_(*plan), sum_(sum), rule_(rule), threads_(omp_get_max_threads()),
        number_(plan->team.next_number()) {
    if (!rule) return;
    settings_ = *settings;
    for (const Piece& piece : plan->pieces) {
      const double* row = rates[piece.row];
      rates_.push_back({row[0], row[1], row[2], 0, 0});
    }
  }

  ~Pass() { plan_.team.give_up_before(number_ + 1, false); }

  void run() {
    const double start = now();
    timed_ = rule_ && sum_.terms && plan_.runs++ % 16 == 0;
    work();
    const double busy = now() - start - waited_;
    if (timed_) plan_.share_of_sum = adding_ / busy;
    const double in_sums = !rule_ ? busy : sum_.terms ? busy * plan_.share_of_sum : 0;
    charge(kWaiting, waited_), charge(kSums, in_sums), charge(kUpdates, busy - in_sums);
    if (waited_) trace(kWaiting, start, start + waited_);
    trace(rule_ ? kUpdates : kSums, start + waited_, start + waited_ + busy);
  }

 private:
  using Part = Plan::Part;

  void work() {
    plan_.find_memory();
    plan_.team.give_up_before(number_, true);
    if (!rule_) return each_block([&](const Part& part, float*) { add_up(part); }, nullptr);
    if (rule_->trial) find_norms();
    each_block(
        [&](const Part& part, float* steps) {
          if (!rule_->trial) add_up(part);
          compute(rule_->update, part, steps);
          if (float* master = plan_.tensors[part.piece].master) {
            run_widest<Subtract>(master + part.start, steps, part.length);
            std::copy_n(master + part.start, part.length, steps);
          }
          apply(part, steps);
        },
        [&](const Part& part, const float* steps) { apply(part, steps); });
  }

  // One rank calls `make(block, message)`, and the others then call `take(block, message)`.
  template <typename Make, typename Take>
  void each_block(Make make, Take take) {
    const auto over = [&](int64_t portion, float* messages, auto work) {
      const int64_t first = plan_.portions[portion], end = plan_.portions[portion + 1];
#pragma omp parallel for schedule(static) num_threads(threads_) if (end - first > 16)
      for (int64_t index = first; index < end; ++index) {
        alignas(64) float spare[kBlock];
        spare[0] = spare[1] = 0;
        const Part& part = plan_.blocks[index];
        work(part, messages ? messages + part.place : spare);
      }
    };
    const uint64_t kind = ((plan_.total * 64 + sum_.terms) * 64 + sum_.targets) * 2 + !rule_;
    const uint64_t signature = kind + (number_ << 48);
    waited_ += plan_.team.share_out(
        plan_.rounds, signature,
        [&](int64_t portion, float* messages) { over(portion, messages, make); },
        [&](int64_t portion, float* messages) {
          if constexpr (!std::is_null_pointer_v<Take>) over(portion, messages, take);
        });
  }

  void add_up(const Part& part) {
    const bool timed = timed_ && omp_get_thread_num() == 0;
    const double start = timed ? now() : 0;
    if (sum_.terms) add_terms(part);
    if (timed) adding_ += now() - start;
  }

  void add_terms(const Part& part) const {
    char* const* arrays = &plan_.terms[part.piece * plan_.team.size];
    switch (plan_.pieces[part.piece].width) {
      case 2: return run_widest<AddUp<Half>>(sum_, arrays, part.start, part.length);
      case 4: return run_widest<AddUp<float>>(sum_, arrays, part.start, part.length);
      default: return run_widest<AddUp<double>>(sum_, arrays, part.start, part.length);
    }
  }

  // Returns the weights that the formula has seen.
  const float* compute(Rule::Loop loop, const Part& part, float* steps) const {
    const Plan::Tensor& tensor = plan_.tensors[part.piece];
    alignas(64) float widened[kBlock];
    Block block{part.length, widened, nullptr, {}, steps};
    if (tensor.master) {
      run_widest<ToFloats>(at<const Half>(tensor.gradient, part), widened, part.length);
      block.weight = tensor.master + part.start;
    } else {
      block.gradient = at<float>(tensor.gradient, part);
      block.weight = at<float>(tensor.weight, part);
    }
    for (int n = 0; n < kMostStates; ++n) {
      if (tensor.states[n]) block.states[n] = tensor.states[n] + part.start;
    }
    loop(settings_, rates_[part.piece], block);
    return block.weight;
  }

  // For a weight with a master copy, the message is that copy's new value.
  void apply(const Part& part, const float* message) const {
    const Plan::Tensor& tensor = plan_.tensors[part.piece];
    if (tensor.master) {
      run_widest<ToHalves>(message, at<Half>(tensor.weight, part), part.length);
    } else {
      float* weight = at<float>(tensor.weight, part);
      if (settings_.overwrites) {
        const float rescale = settings_.rescale;
        const float wd = settings_.overwrites > 1 ? rates_[part.piece].wd : 0;
        run_widest<Overwrite>(at<float>(tensor.gradient, part), weight, rescale, wd, part.length);
      }
      run_widest<Subtract>(weight, message, part.length);
    }
    const int64_t width = plan_.pieces[part.piece].width, start = part.start * width;
    if (tensor.copy) std::copy_n(tensor.weight + start, part.length * width, tensor.copy + start);
  }

  void find_norms() {
    std::vector<float> squares(2 * plan_.blocks.size());
    const auto note = [&](const Part& part, const float* message) {
      std::copy_n(message, 2, &squares[2 * (&part - plan_.blocks.data())]);
    };
    each_block(
        [&](const Part& part, float* message) {
          alignas(64) float steps[kBlock];
          add_up(part);
          run_widest<SumOfSquares>(compute(rule_->trial, part, steps), part.length, message);
          run_widest<SumOfSquares>(steps, part.length, message + 1);
          note(part, message);
        },
        note);
    for (size_t index = 0; index < plan_.blocks.size(); ++index) {
      Rates& rates = rates_[plan_.blocks[index].piece];
      rates.weight_norm += squares[2 * index], rates.trial_norm += squares[2 * index + 1];
    }
    for (Rates& rates : rates_) {
      rates.weight_norm = std::sqrt(rates.weight_norm);
      rates.trial_norm = std::sqrt(rates.trial_norm);
    }
  }

  template <typename Value>
  static Value* at(char* values, const Part& part) {
    return reinterpret_cast<Value*>(values) + part.start;
  }

  const std::shared_ptr<Plan> owner_;
  Plan& plan_;
  const Sum sum_;
  const Rule* const rule_;
  const int threads_;  // the caller's: MXNet's spare threads have no limit of their own
  const uint64_t number_;
  Settings settings_;
  std::vector<Rates> rates_;
  bool timed_ = false;  // reading the clock for each block would slow every step
  double waited_ = 0, adding_ = 0;
};

}  // namespace

void add_rule(const char* name, Rule rule) { rules()[name] = rule; }

extern "C" int kvstore_hvd_board_row_bytes() { return sizeof(BoardRow); }

// `everyones`, which may be null, has each rank's gradient for each piece.
extern "C" void kvstore_hvd_plan(const void* pieces, int count, const Handle* everyones,
                                 const void* members, void** plan) {
  *plan = new std::shared_ptr<Plan>(new Plan(static_cast<const Piece*>(pieces), count, everyones,
                                             *static_cast<const Members*>(members)));
}

extern "C" void kvstore_hvd_drop_plan(void* plan) {
  delete static_cast<std::shared_ptr<Plan>*>(plan);
}

extern "C" int kvstore_hvd_pass(void* handle, int device, const Sum* sum, const char* rule,
                                const Settings* settings, const double (*rates)[3]) {
  const auto& plan = *static_cast<std::shared_ptr<Plan>*>(handle);
  Pass* pass = new Pass(plan, *sum, rule ? &rules().at(rule) : nullptr, settings, rates);
  return plan->queue(pass, device, "kvstore_hvd_pass", plan->team.size > 1);
}
